"""An XLA custom call to any packed function. dispatch.cpp is its other half.

jax-tvm-ffi has room for few handlers and never frees one, so one handler serves all calls of a
kind. It finds the function and its arguments under the number of the call's site.
"""

import ctypes
import enum
import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dlhub._base.aliases import Argument, Array, Context, PackedFunction
from dlhub._base.devices import Device, encode_device
from dlhub._base.dtypes import BFLOAT, BOOL, COMPLEX, FLOAT, INT, UINT, DType, encode_dtype
from dlhub._base.errors import ExchangeError, require
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._cuda import driver
from dlhub._signatures.binding import ArrayType

_TARGET, _GRAPH_TARGET = "dlhub_dispatch", "dlhub_dispatch_in_graphs"
_ANY_ADDRESS = 1 << 12
_DRIVER_FUNCTIONS = ("cuStreamSynchronize", "cuMemcpyDtoDAsync_v2")


class Role(enum.IntEnum):
    """What a custom call passes in one place. dispatch.cpp uses the same numbers."""

    CONSTANT = 0
    STREAM = 1
    READ = 2
    WRITTEN = 3
    RESULT = 4  # a tensor that the function returns
    SCALAR = 5  # a 0-d float32 or float64 array on the host, which is passed as its number
    SCRATCH = 6  # a result that only serves as the function's scratch memory


class Slot(NamedTuple):
    """One argument or result of the packed function behind a custom call."""

    role: Role
    value: Argument = None  # a constant, an input, or the values that an output starts with
    type: ArrayType | None = None  # as the function sees it
    output: ArrayType | None = None  # as JAX does
    align: int = 0


def check_carried(subject: str, type_: ArrayType) -> None:
    if type_.dtype.bits < 8:
        raise ExchangeError(
            f"{subject} must have elements of whole bytes in traced JAX code, got {type_}. "
            "Keep them packed in a uint8 array"
        )
    if any(map(jax.export.is_symbolic_dim, type_.shape)):
        raise ExchangeError(
            f"{subject} must have a fixed shape in traced JAX code, got {type_}. Use jax.jit"
        )


def scratch_slot(function: PackedFunction, index: int, slots: Sequence[Slot]) -> Slot:
    """The memory that a function asks for on one GPU. To measure it reads none of its arrays."""

    def argument(slot: Slot) -> Argument:
        if slot.type is None:
            return slot.value
        dtype, device = encode_dtype(slot.type.dtype), encode_device(Device("cuda", index))
        return _native.describe(_ANY_ADDRESS, slot.type.shape, None, dtype, device, 0, None)

    nbytes = _native.measure_scratch(function, tuple(map(argument, slots)))
    block = ArrayType(DType("uint8"), (nbytes,))
    return Slot(Role.SCRATCH, None, block, block)


def custom_call(
    context: Context,
    name: str,
    functions: Mapping[int, PackedFunction],
    slots: Sequence[Slot],
    *,
    platform: str,
    borrows: bool,
    waits: bool = False,
    may_be_captured: bool = False,
    has_effects: bool = False,
) -> list[jax.Array]:
    """The outputs of a call to the function of the device that it runs on, by that one's index."""
    target = _target(platform, may_be_captured)
    operands: list[jax.Array] = []
    outputs = [slot.output for slot in slots if slot.output is not None]
    given = sum(slot.type is not None and slot.value is not None for slot in slots)
    fields, aliases, written = [], {}, 0
    for role, value, type_, output, align in slots:
        if type_ is None:
            fields.append((role, value, 0, (0, 0, 0), (), 0))
            continue
        buffer = len(operands) if output is None else given + written
        fields.append((role, None, buffer, encode_dtype(type_.dtype), type_.shape, align))
        if value is not None:
            if output is not None:
                aliases[len(operands)] = written
            operands.append(_encode(value))
        written += output is not None

    # Random, so that an executable that was saved and loaded elsewhere finds no other's site.
    number = secrets.randbits(62) + 1
    get_item = ffi().get_global_func("ffi.ArrayGetItem")
    site = _native.add_xla_site(number, name, dict(functions), fields, get_item, borrows, waits)
    # It is never called. Unlike a keepalive, a host callback lasts until the last run has ended.
    context.module_context.add_host_callback(lambda: site)
    shapes = [jax.eval_shape(_encode, jax.ShapeDtypeStruct(o.shape, str(o.dtype))) for o in outputs]
    call = jax.ffi.ffi_call(
        target, shapes, input_output_aliases=aliases, has_side_effect=has_effects
    )
    results = call(*operands, site=np.int64(number))
    return [_decode(result, type_.dtype) for result, type_ in zip(results, outputs, strict=True)]


@functools.cache
def _target(platform: str, may_be_captured: bool) -> str:
    """The handler's name. XLA makes one that may be captured a part of its CUDA graphs."""
    name = _GRAPH_TARGET if may_be_captured else _TARGET
    if platform == "cuda":
        library = driver.library()
        addresses = (
            ctypes.cast(library[name], ctypes.c_void_p).value for name in _DRIVER_FUNCTIONS
        )
        _native.connect_xla_to_cuda(*addresses)
    require("jax_tvm_ffi", extra="jax").register_ffi_target(
        name,
        ffi().Function.__from_extern_c__(_native.xla_dispatcher()),
        ["attrs.site", "args", "rets"],
        platform="cpu" if platform == "cpu" else "gpu",
        allow_cuda_graph=may_be_captured,
    )
    return name


def _is_native(dtype: DType) -> bool:
    """Whether every jax-tvm-ffi passes it. The rest go as integers with the same bytes."""
    return dtype.code in (BOOL, INT, UINT, BFLOAT) or (dtype.code == FLOAT and dtype.bits < 64)


def _encode(array: Array) -> jax.Array:
    dtype = DType(array.dtype)
    if dtype.code == COMPLEX:
        return _encode(jnp.stack([array.real, array.imag], axis=-1))
    return array if _is_native(dtype) else jax.lax.bitcast_convert_type(array, f"uint{dtype.bits}")


def _decode(array: Array, dtype: DType) -> jax.Array:
    if dtype.code == COMPLEX:
        parts = _decode(array, DType(f"float{dtype.bits // 2}"))
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    return array if _is_native(dtype) else jax.lax.bitcast_convert_type(array, str(dtype))
