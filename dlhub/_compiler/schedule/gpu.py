"""Makes a PrimFunc fit to launch on a GPU, or refuses it."""

import importlib.util
import os
import shutil

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight

from dlhub._base.errors import Error
from dlhub._compiler.analysis.aliases import IrNode, Stmt, TvmTarget
from dlhub._compiler.analysis.nodes import dtype_of, find, is_gpu_scheduled, operation, thread_of
from dlhub._compiler.rewrites import with_statements

VECTOR_ALIGNMENT = 32  # the widest load that a CUDA thread makes
_RULES = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction)


def scheduled(name: str, function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc:
    """`function` with every access to its buffers on a GPU thread."""
    if not is_gpu_scheduled(function):
        function = _default_schedule(function, target)
    if not is_gpu_scheduled(function) or _touches_buffers_on_host(function):
        raise Error(
            f"{name}: every loop over its buffers must be bound to GPU threads, and dlight found "
            "no such schedule. Write it with T.sblock and no CPU schedule, bind its loops "
            "yourself, or call it with CPU arrays"
        )
    return without_empty_launches(function)


def without_empty_launches(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM launches one block in place of none, and it would run over an empty array."""
    return with_statements(function, lambda nests: [_unless_empty(function, n) for n in nests])


def has_vectors(function: tirx.PrimFunc) -> bool:
    loops = find(function.body, tirx.For)
    loads = find(function.body, ir.TensorLoad)
    return (
        any(loop.kind == tirx.ForKind.VECTORIZED for loop in loops)
        or any(tvm_ffi.dtype(dtype_of(load)).lanes > 1 for load in loads)
        or bool(find(function.body, tirx.Ramp))
    )


def choose_compiler() -> None:
    """TVM compiles CUDA with NVRTC unless told otherwise, even where there is only nvcc."""
    has_nvrtc = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    if not has_nvrtc and shutil.which("nvcc"):
        os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")


def _default_schedule(function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc:
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    for rule in (*_RULES, dlight.gpu.Fallback):
        try:
            schedule = rule().apply(function, target, False)
        except (AssertionError, IndexError, ValueError, tvm.error.InternalError, RuntimeError):
            continue  # dlight's rules raise as often as they decline
        if schedule is not None:
            return schedule.mod["main"]
    return function


def _touches_buffers_on_host(function: tirx.PrimFunc) -> bool:
    touched = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        is_entry = isinstance(node, tirx.AttrStmt) and node.attr_key == "tirx.device_entry"
        if is_entry or _is_launched(node) or operation(node) == "address_of":
            return tvm_ffi.WalkResult.SKIP
        if isinstance(node, tirx.BufferStore | ir.TensorLoad):
            buffer = node.buffer if isinstance(node, tirx.BufferStore) else node.source
            touched.append(buffer.ty.storage_scope)
        return tvm_ffi.WalkResult.ADVANCE

    kinds = (tirx.For, tirx.AttrStmt, tirx.BufferStore, ir.TensorLoad, ir.Call)
    tvm_ffi.structural_walk(function.body, (kinds, visit), order="pre")
    return any(scope != "local" for scope in touched)


def _is_launched(node: IrNode) -> bool:
    return thread_of(node).startswith(("blockIdx", "threadIdx"))


def _unless_empty(function: tirx.PrimFunc, nest: Stmt) -> Stmt:
    launches = [node for node in find(nest, tirx.For, tirx.AttrStmt) if _is_launched(node)]
    extents = [node.extent if isinstance(node, tirx.For) else node.value for node in launches]
    known = set(find(function.params, ir.Var))
    checks = [
        extent > 0
        for extent in extents
        if not isinstance(extent, tirx.IntImm) and known.issuperset(find(extent, ir.Var))
    ]
    if not checks or not _is_launched(nest):
        return nest
    # A loop of one turn or none: TVM refuses barriers under an `if`, even one on the host.
    turns = tirx.all(*checks).astype("int32")
    return tirx.For(
        ir.Var("launch", "int32"), tirx.const(0, "int32"), turns, tirx.ForKind.SERIAL, nest
    )
