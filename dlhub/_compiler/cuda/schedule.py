"""Makes a PrimFunc fit to launch on a GPU, or refuses it."""

import inspect
import re

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight

from dlhub._base.errors import Error
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.arithmetic.sealing import sealed
from dlhub._compiler.cuda.lowering import lowered, register_extrema
from dlhub._compiler.cuda.rules import fallback
from dlhub._compiler.cuda.rules import program as rules
from dlhub._compiler.cuda.rules.launching import only_if
from dlhub._compiler.cuda.toolkits import find_compiler
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.nests import Nest
from dlhub._compiler.ir.reading import outermost, read_nests
from dlhub._compiler.ir.stages import Reduction, Stage
from dlhub._compiler.tir.aliases import IrNode, Stmt, TvmTarget
from dlhub._compiler.tir.blocks import has_schedule
from dlhub._compiler.tir.expressions import constant, substituted
from dlhub._compiler.tir.nodes import (
    buffers_in,
    dtype_of,
    find,
    is_gpu_scheduled,
    operation,
    thread_of,
)
from dlhub._compiler.tir.rewrites import with_statements
from dlhub._compiler.transforms import reductions

VECTOR_ALIGNMENT = 32  # the widest load that a CUDA thread makes
_WITHOUT_TENSOR_CORES = "sm_60"

# dlight imports hundreds of scripts for tensor cores, and TVMScript inspects the stack for each.
# A frame with no file then costs a search of all modules, which adds up to minutes.
for _module in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
    inspect.modulesbyfile.setdefault(f"<frozen {_module}>", _module)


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
        if (fast := _by_dlight(function, target)) is None:
            own, effects = rules.scheduled(started, is_packed=is_packed), Effects(started)
            function = _by_fallback(name, started) if own is None else own
        elif both := _with_fallback_if_empty(fast, started, effects := Effects(function)):
            function, effects = both, Effects(started)
        else:
            function = fast
    if _touches_buffers_on_host(function):
        raise Error(
            f"{name}: every loop over its buffers must be bound to GPU threads, or none, and no "
            "size may come from an array. Bind the rest, or call it with CPU arrays"
        )
    return without_empty_launches(function), effects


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


def _by_dlight(function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc | None:
    """A lone matrix product, with what comes before and after it. dlight has tensor cores."""
    stages = _stages(function) if isinstance(function.body, s_tir.SBlockRealize) else None
    reducing = [stage for stage in stages or () if stage.reduction]
    if len(reducing) != 1 or not _is_matrix_product(reducing[0]):
        return None
    for_rules = target
    if not _can_tensorize(target):
        for_rules = tvm.target.Target({**target.export(), "arch": _WITHOUT_TENSOR_CORES})
    register_extrema()
    # dlight simplifies what it inlines.
    function = sealed(function, lambda store: True)
    try:
        schedule = dlight.gpu.Matmul().apply(function, for_rules, False)
        result = schedule and _without_int8_pipelines(schedule.mod["main"])
        return result if result is not None and _can_be_launched(result, target) else None
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # dlight's rules raise as often as they decline


def _can_be_launched(function: tirx.PrimFunc, target: TvmTarget) -> bool:
    """dlight may leave loops on the host, or give a thread a buffer whose size is not fixed."""
    if _touches_buffers_on_host(function):
        return False
    _, device = lowered(tvm.IRModule({"main": function.with_attr("global_symbol", "main")}), target)
    buffers = [node.buffer for node in find(list(device.functions.values()), tirx.AllocBuffer)]
    fixed = (buffer.ty.shape for buffer in buffers if buffer.ty.storage_scope != "shared.dyn")
    return all(constant(size) is not None for shape in fixed for size in shape)


def _with_fallback_if_empty(
    fast: tirx.PrimFunc, started: tirx.PrimFunc, effects: Effects
) -> tirx.PrimFunc | None:
    """dlight's loops write nothing for a reduction over nothing, so such a call takes the others.

    None if there is no such call.
    """
    lengths = reductions.required_lengths(effects).values()
    if not lengths:
        return None
    has_terms = tirx.all(*(length > 0 for length in lengths))
    simple = without_empty_launches(fallback.scheduled(started)).body
    scratch = [node.buffer for node in find(simple, tirx.AllocBuffer)]
    simple = substituted(simple, {buffer: ir.Var(buffer.name, buffer.ty) for buffer in scratch})
    return with_statements(
        without_empty_launches(fast),
        lambda nests: [
            only_if(has_terms, tirx.stmt_seq(*nests)),
            only_if(tirx.Not(has_terms), simple),
        ],
    )


def _is_matrix_product(stage: Stage) -> bool:
    """dlight's rule for a matrix product pads the terms' operands with zeros, whatever they are."""
    match stage.reduction:
        case Reduction(combination=(Combiner.SUM, tirx.Mul() as term)):
            return all(map(_is_cast_load, (term.a, term.b))) and bool(Contraction.of(stage))
    return False


def _is_cast_load(factor: IrNode) -> bool:
    return isinstance(factor.value if isinstance(factor, tirx.Cast) else factor, ir.TensorLoad)


def _without_int8_pipelines(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM can't lower the software pipeline that dlight asks for around int8 tensor cores."""

    def plain(loop: tirx.For) -> Stmt:
        is_pipeline = "software_pipeline_stage" in loop.annotations
        if not is_pipeline or "int8" not in map(dtype_of, buffers_in(loop)):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body)

    return tvm_ffi.structural_map(function, (tirx.For, plain))


def _stages(function: tirx.PrimFunc) -> list[Stage] | None:
    """None unless all its nests are regular: dlight would believe a scan's axes to be spatial."""
    if has_schedule(function.body):
        return None
    nests = list(read_nests(outermost(function.body)[0], ()))
    regular = [nest for nest in nests if isinstance(nest, Nest) and nest.is_regular]
    return [s for nest in regular for s in nest.stages] if len(regular) == len(nests) else None


def _can_tensorize(target: TvmTarget) -> bool:
    # `tensorize` serialises IR, on which TVM 0.27 crashes from tvm-ffi 0.1.15 on.
    if tuple(map(int, re.findall(r"\d+", tvm_ffi.__version__)[:3])) >= (0, 1, 15):
        return False
    try:
        return find_compiler(str(target.attrs["arch"])).has_tensor_core_headers
    except Error:  # it is raised again if a compiler is needed
        return False


def _by_fallback(name: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
    result = fallback.scheduled(function)
    launches = [loop for loop in find(result.body, tirx.For) if _is_launched(loop)]
    if any("packed" in operation(call) for call in find(result.body, ir.Call)):
        problem = "calls a packed function, which may read its arrays on the host"
    elif find(launches, tirx.AssertStmt, tirx.Return):
        problem = "asserts or returns among its accesses to arrays, which a GPU's threads can't"
    else:
        return result
    raise Error(f"{name}: it {problem}. Schedule it for the GPU, or call it with CPU arrays")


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
    return only_if(tirx.all(*checks), nest)
