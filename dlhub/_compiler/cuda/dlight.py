"""Gives a lone matrix product to TVM's dlight, which has tensor cores."""

import inspect
import re

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight

from dlhub._base.errors import Error
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.arithmetic.sealing import sealed
from dlhub._compiler.cuda.bound_loops import (
    touches_buffers_on_host,
    without_empty_launches,
)
from dlhub._compiler.cuda.lowering import lowered, register_extrema
from dlhub._compiler.cuda.rules import fallback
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
)
from dlhub._compiler.tir.rewrites import with_statements
from dlhub._compiler.transforms import reductions

_WITHOUT_TENSOR_CORES = "sm_60"

# dlight imports hundreds of scripts for tensor cores, and TVMScript inspects the stack for each.
# A frame with no file then costs a search of all modules, which adds up to minutes.
for _module in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
    inspect.modulesbyfile.setdefault(f"<frozen {_module}>", _module)


def scheduled(
    function: tirx.PrimFunc, started: tirx.PrimFunc, target: TvmTarget
) -> tuple[tirx.PrimFunc, Effects] | None:
    """None unless dlight takes it. `started` is `function` with its reductions' starts first."""
    if (fast := _by_dlight(function, target)) is None:
        return None
    both = _with_fallback_if_empty(fast, started, effects := Effects(function))
    return (both, Effects(started)) if both else (fast, effects)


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
    if touches_buffers_on_host(function):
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
