"""Arrays of every framework and layout, and an oracle that doesn't use DLPack."""

import ctypes
import math

import jax
import jax.numpy as jnp
import ml_dtypes  # noqa: F401  (registers its dtypes' names)
import numpy as np
import torch
import tvm
import tvm_ffi

from support.dlpack import DLTensor, Producer

FRAMEWORKS = ("numpy", "torch", "jax", "tvm")
DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e3m4"),
)
WIDE = ("int64", "uint64", "float64", "complex128")

# name: (shape, strides, offset), in elements, within a buffer of BUFFER elements
BUFFER = 256
LAYOUTS = {
    "contiguous": ((4, 6), (6, 1), 0),
    "transposed": ((6, 4), (1, 6), 0),
    "permuted": ((3, 2, 4), (4, 12, 1), 0),
    "stepped": ((4, 3), (12, 2), 0),
    "cropped": ((3, 4), (10, 1), 0),
    "offset": ((4, 6), (6, 1), 1),
    "reversed": ((4, 6), (-6, 1), 18),
    "both reversed": ((4, 6), (-6, -1), 23),
    "broadcast": ((4, 6), (0, 1), 0),
    "windows": ((4, 3), (1, 1), 0),
    "odd size-1 axes": ((1, 5, 1), (77, 1, 33), 0),
    "0-d": ((), (), 0),
    "empty": ((4, 0, 6), (1, 1, 1), 0),
    "rank 32": ((2, *[1] * 29, 2, 3), (1, *[1] * 29, 6, 2), 0),
}


def aligned(shape, dtype="float32", offset=0):
    """Zeros that start `offset` bytes past a 64-byte boundary."""
    nbytes = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + 64 + offset, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def filled(values, dtype="float32", offset=0):
    array = aligned(np.shape(values), dtype, offset)
    array[...] = values
    return array


def has_dtype(framework, dtype):
    if framework == "torch":
        return hasattr(torch, dtype)
    return framework != "jax" or dtype not in WIDE or jax.config.jax_enable_x64


def can_make(framework, layout, dtype):
    forward = min(LAYOUTS[layout][1], default=0) >= 0
    return has_dtype(framework, dtype) and (forward or framework != "torch")


def make(framework, layout, dtype):
    """An array of `framework`, and a NumPy copy of its values. Every element's bytes differ."""
    shape, strides, offset = LAYOUTS[layout]
    item = np.dtype(dtype).itemsize
    raw = aligned(BUFFER * item, "uint8")
    raw[:] = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 64, raw.size)
    array = np.ndarray(shape, dtype, raw, offset * item, [stride * item for stride in strides])
    expected = array.copy()
    if framework == "torch":
        array = torch.tensor(raw).view(getattr(torch, dtype)).as_strided(shape, strides, offset)
    elif framework == "jax":
        array = jnp.array(expected)
    elif framework == "tvm":
        producer = Producer(raw, shape, strides, dtype, byte_offset=offset * item)
        array = tvm_ffi.from_dlpack(producer.capsule())
    return array, expected


def values(array):
    """A NumPy copy, read by the framework's own means or straight from the address."""
    if isinstance(array, torch.Tensor):
        flat = array.detach().resolve_conj().resolve_neg().flatten()
        raw = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).tolist()
        dtype = str(array.dtype).removeprefix("torch.")
        return np.array(raw, np.uint8).view(dtype).reshape(array.shape)
    return np.array(memory_of(array) if isinstance(array, tvm_ffi.core.Tensor) else array)


def memory_of(tensor):
    """A NumPy array at a TVM tensor's addresses."""
    dtype = np.dtype(_tvm_dtype(tensor))
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(tensor.data_ptr()), "u1")
    raw = np.lib.stride_tricks.as_strided(first, (*tensor.shape, dtype.itemsize), (*strides, 1))
    return raw.view(dtype)[..., 0]


def _tvm_dtype(tensor):
    encoded = DLTensor.from_address(tensor.__chandle__() + 24)  # `.dtype` raises for complex
    return f"complex{encoded.bits}" if encoded.code == 5 else str(tensor.dtype)


def address(array):
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.unsafe_buffer_pointer() if isinstance(array, jax.Array) else array.data_ptr()


def framework_of(array):
    types = (np.ndarray, torch.Tensor, jax.Array, tvm_ffi.core.Tensor)
    return next(name for name, cls in zip(FRAMEWORKS, types, strict=True) if isinstance(array, cls))


def in_framework(framework, array):
    """A copy of a NumPy array."""
    makers = {"numpy": np.array, "torch": torch.tensor, "jax": jnp.array, "tvm": tvm.runtime.tensor}
    return makers[framework](np.ascontiguousarray(array).reshape(array.shape))


def assert_same(array, expected):
    """Bit for bit."""
    got, expected = values(array), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.ravel().tobytes() == expected.ravel().tobytes()
