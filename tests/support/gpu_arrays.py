"""Arrays on a real GPU, made and read by each framework's own means and never by dlhub."""

import cupy
import jax
import ml_dtypes  # noqa: F401  (it gives NumPy the name "bfloat16")
import numpy as np
import torch
import tvm_ffi

from support.dlpack import managed

FRAMEWORKS = {"torch": torch.Tensor, "cupy": cupy.ndarray, "jax": jax.Array, "tvm": tvm_ffi.Tensor}


def make(framework, values, layout=lambda array: array, device=0):
    """`layout` slices or transposes it. JAX has no views, so it gets the values that result."""
    if framework == "jax":
        return jax.device_put(np.ascontiguousarray(layout(values)), jax.devices("cuda")[device])
    data = np.ascontiguousarray(values).view(np.uint8)
    if framework == "torch":
        return layout(torch.tensor(data, device=device).view(getattr(torch, values.dtype.name)))
    with cupy.cuda.Device(device):
        array = layout(cupy.asarray(data).view(values.dtype))
        return array if framework == "cupy" else as_tvm(array)


def as_tvm(array):
    """CuPy exports a negative stride as a huge positive one, so its capsule is corrected."""
    capsule = array.__dlpack__(max_version=(1, 0))
    for axis, stride in enumerate(array.strides):
        managed(capsule).tensor.strides[axis] = stride // array.itemsize
    return tvm_ffi.from_dlpack(capsule)


def read(array):
    """On the framework's current stream, with no other wait, so that a missing one shows."""
    if isinstance(array, jax.Array):
        return np.asarray(array)
    if isinstance(array, torch.Tensor):
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        return array.view(getattr(torch, f"int{8 * dtype.itemsize}")).cpu().numpy().view(dtype)
    array = array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
    with array.device:
        return array.view(f"u{array.itemsize}").get().view(array.dtype)


def address(array):
    if isinstance(array, jax.Array):
        return array.unsafe_buffer_pointer()
    return array.data.ptr if isinstance(array, cupy.ndarray) else array.data_ptr()


def stall(handle):
    """Keep a stream busy for about a tenth of a second, which the host needs far less than."""
    stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
