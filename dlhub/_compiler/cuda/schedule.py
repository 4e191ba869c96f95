"""Makes a PrimFunc fit to launch on a GPU, or refuses it."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._base.errors import Error
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.cuda.bound_loops import (
    is_launched,
    touches_buffers_on_host,
    without_empty_launches,
)
from dlhub._compiler.cuda.compilers import capability_of
from dlhub._compiler.cuda.rules import fallback
from dlhub._compiler.cuda.rules import program as rules
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._compiler.tir.nodes import (
    dtype_of,
    find,
    is_gpu_scheduled,
    operation,
)
from dlhub._compiler.transforms import reductions

VECTOR_ALIGNMENT = 32  # the widest load that a CUDA thread makes


def scheduled(
    name: str, function: tirx.PrimFunc, target: TvmTarget, *, is_packed: bool
) -> tuple[tirx.PrimFunc, Effects]:
    """`function` with every access to its buffers on a GPU thread.

    It comes with the effects of the loops that it runs, which say what may not be empty.
    `is_packed` is whether its parameters will keep the strides that they have now.
    """
    if is_gpu_scheduled(function):
        effects = Effects(function)
    else:
        started = reductions.with_starts_first(function)
        capability = capability_of(str(target.attrs["arch"]))
        own, effects = rules.scheduled(started, capability, is_packed=is_packed), Effects(started)
        function = _by_fallback(name, started) if own is None else own
    if touches_buffers_on_host(function):
        raise Error(
            f"{name}: every loop over its buffers must be bound to GPU threads, or none, and no "
            "size may come from an array. Bind the rest, or call it with CPU arrays"
        )
    return without_empty_launches(function), effects


def has_vectors(function: tirx.PrimFunc) -> bool:
    loops = find(function.body, tirx.For)
    loads = find(function.body, ir.TensorLoad)
    return (
        any(loop.kind == tirx.ForKind.VECTORIZED for loop in loops)
        or any(tvm_ffi.dtype(dtype_of(load)).lanes > 1 for load in loads)
        or bool(find(function.body, tirx.Ramp))
    )


def _by_fallback(name: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
    result = fallback.scheduled(function)
    launches = [loop for loop in find(result.body, tirx.For) if is_launched(loop)]
    if any("packed" in operation(call) for call in find(result.body, ir.Call)):
        problem = "calls a packed function, which may read its arrays on the host"
    elif find(launches, tirx.AssertStmt, tirx.Return):
        problem = "asserts or returns among its accesses to arrays, which a GPU's threads can't"
    else:
        return result
    raise Error(f"{name}: it {problem}. Schedule it for the GPU, or call it with CPU arrays")
