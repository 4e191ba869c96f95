"""Reductions over nothing. TVM sets the initial value in the first iteration, so it sets none."""

from collections.abc import Iterable, Iterator

import tvm
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.algebra import Poly
from dlhub._compiler.analysis.aliases import Expr, IrNode
from dlhub._compiler.analysis.dataflow import usage
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.analysis.nodes import find, is_reduced
from dlhub._compiler.rewrites import refusal, with_statements


def allowing_empty(
    function: tirx.PrimFunc, effects: Effects, filled: Iterable[int]
) -> tuple[tirx.PrimFunc, Effects]:
    """`function` with each initial value set before its loop, if it still fills its outputs."""
    if not effects.reduced:
        return function, effects
    try:
        decomposed = _decomposed(function)
    except (s_tir.ScheduleError, tvm.error.InternalError):  # it is no tree of simple blocks
        return function, effects
    after = Effects(decomposed)
    if all(usage(after, position).is_filled for position in filled):
        return decomposed, after
    return function, effects


def required_lengths(effects: Effects) -> dict[Poly, Expr]:
    """The lengths that must not be 0. One that would empty every result too may be."""
    written = [effects.shapes[p] for p in effects.positions("write") | effects.positions("escape")]
    lengths = {effects.size(length): length for length in effects.reduced}
    return {size: lengths[size] for size in lengths if any(size not in s for s in written)}


def refusing_empty(name: str, function: tirx.PrimFunc, length: Expr) -> tirx.PrimFunc:
    message = (
        f"{name}: it reduces over {length} elements, which must be at least 1, got none. "
        "Pass larger arguments"
    )
    return with_statements(function, lambda rest: [refusal(length > 0, message), *rest])


def _decomposed(function: tirx.PrimFunc) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(function)
    for block in list(_blocks(schedule, schedule.get_sblock("root"))):
        node = schedule.get(block)
        if node.init is None:
            continue
        realized = find(schedule.mod["main"].body, s_tir.SBlockRealize)
        values = next(r.iter_values for r in realized if r.block.same_as(node))
        bindings = list(zip(node.iter_vars, values, strict=True))
        reducing = set(find([value for axis, value in bindings if is_reduced(axis)], ir.Var))
        spatial = set(find([value for axis, value in bindings if not is_reduced(axis)], ir.Var))
        loops = [x for x in schedule.get_loops(block) if schedule.get(x).loop_var in reducing]
        # A loop that is fused from both kinds is as empty for the initial values as for the rest.
        if loops and not any(schedule.get(loop).loop_var in spatial for loop in loops):
            schedule.decompose_reduction(block, loops[0])
    return schedule.mod["main"]


def _blocks(schedule: s_tir.Schedule, parent: IrNode) -> Iterator[IrNode]:
    for block in schedule.get_child_blocks(parent):
        yield block
        yield from _blocks(schedule, block)
