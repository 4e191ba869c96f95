"""The default schedule for a CPU: read the loops as stages, fuse them, and give each its rule."""

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from dlhub._compiler.analysis.dependences import is_independent, is_transparent
from dlhub._compiler.cpu.schedule.branches import speculated
from dlhub._compiler.cpu.schedule.fusion import Step, fused
from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.rows import RowGroup, grouped
from dlhub._compiler.cpu.schedule.rules import channels, contraction, reduction, transpose
from dlhub._compiler.ir.reading import joined, read_stages
from dlhub._compiler.ir.stages import Stage, looped
from dlhub._compiler.tir.aliases import Buffer, IrNode, Stmt, TvmTarget
from dlhub._compiler.tir.indices import by_offsets, folded
from dlhub._compiler.tir.nodes import buffers_in, find
from dlhub._compiler.tir.rewrites import through

SCHEDULED = "dlhub.scheduled"
"""Marks a function whose vector loops each hold one store, and whose local buffers fit whole
vectors. Where a condition guards that store, it holds in the first lane."""

_TO_PLAIN_LOOPS = tvm.transform.Sequential(
    [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)


def scheduled(function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc:
    """`function` with a schedule for `target`; as it is, if it has its own."""
    if (plain := as_plain_loops(function)) is None:
        return function
    body = _sequence(plain.body, Processor.of(target))
    return through(plain.with_body(body).with_attr(SCHEDULED, True), [tirx.transform.ConvertSSA()])


def without_blocks(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return _TO_PLAIN_LOOPS(tvm.IRModule({"main": function}))["main"]


def as_plain_loops(function: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """`function` without blocks. None if it has a schedule, or two names for the same memory."""
    if _has_schedule(function):
        return None
    plain = without_blocks(function)
    owners = {*plain.params, *(node.buffer for node in find(plain.body, tirx.AllocBuffer))}
    is_aliased = not owners.issuperset(buffers_in(plain.body))
    return None if is_aliased else plain.with_body(folded(plain.body))


def steps_of(body: Stmt) -> tuple[list[Step], set[Buffer]]:
    """The statements of `body` as fused stages where they can be, and the buffers that it makes."""
    steps: list[Step] = []
    temporaries = set()
    for statement in tirx.stmt_list(body):
        if isinstance(statement, tirx.AllocBuffer):
            temporaries.add(statement.buffer)
            continue
        stages, buffers = read_stages(statement) or ([statement], [])
        temporaries.update(buffers)
        for step in stages:
            last = steps[-1] if steps else None
            if isinstance(last, Stage) and isinstance(step, Stage) and (both := joined(last, step)):
                steps[-1] = both
            else:
                steps.append(step)
    return fused(steps, temporaries), temporaries


def _has_schedule(function: tirx.PrimFunc) -> bool:
    marks = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        if isinstance(node, tirx.For):
            marks.append(node.kind != tirx.ForKind.SERIAL or bool(node.annotations))
        elif not node.iter_values and not node.same_as(function.body):
            return tvm_ffi.WalkResult.SKIP  # an extern operator's loops are its own affair
        else:
            marks.extend(not isinstance(value, ir.Var | tirx.IntImm) for value in node.iter_values)
        return tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(function.body, ((tirx.For, s_tir.SBlockRealize), visit), order="pre")
    return any(marks)


def _sequence(body: Stmt, cpu: Processor) -> Stmt:
    steps, temporaries = steps_of(body)
    nests = [_step(step, cpu) for step in grouped(steps, temporaries)]
    statements = []
    for nest in nests:  # each buffer is made when it is first needed, as its size may be computed
        needed = [buffer for buffer in buffers_in(nest) if buffer in temporaries]
        temporaries.difference_update(needed)
        statements += [*map(tirx.AllocBuffer, needed), nest]
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)


def _step(step: Step | RowGroup, cpu: Processor) -> Stmt:
    if isinstance(step, RowGroup):
        nests = [_stage(stage, cpu.one_thread) for stage in step.stages]
        body = tirx.stmt_seq(*map(tirx.AllocBuffer, step.buffers), *nests)
        return looped(step.axes, body, cpu.outer_loop)
    return _stage(step, cpu) if isinstance(step, Stage) else _loops(step, cpu)


def _stage(stage: Stage, cpu: Processor) -> Stmt:
    stage = speculated(stage).coalesced()
    general = reduction if stage.fold else transpose
    special = contraction.schedule(stage, cpu) or channels.schedule(stage, cpu)
    return special or general.schedule(stage, cpu)


def _loops(node: Stmt, cpu: Processor) -> Stmt:
    """The last resort: threads for a loop whose turns are independent, and rules for its inside."""
    if not isinstance(node, tirx.For) or node.kind != tirx.ForKind.SERIAL or node.annotations:
        return by_offsets(node, sym.Analyzer())
    is_shared = cpu.threads and is_transparent(node) and is_independent(node)
    body = node.body
    if find(body, tirx.For):
        body = _sequence(body, cpu.one_thread if is_shared else cpu)
    else:
        body = by_offsets(body, sym.Analyzer())
    kind = tirx.ForKind.PARALLEL if is_shared else node.kind
    return tirx.For(node.loop_var, node.min, node.extent, kind, body, step=node.step)
