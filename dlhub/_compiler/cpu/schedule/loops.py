"""The last resort, for loops that are no stage: threads where they are independent."""

from collections.abc import Callable

from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import independent_loops, is_transparent
from dlhub._compiler.cpu.schedule.checks import screened
from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.ragged import with_lengths_named
from dlhub._compiler.cpu.schedule.rules import reduction
from dlhub._compiler.cpu.schedule.slices import as_loops
from dlhub._compiler.cpu.schedule.strips import Scheduled
from dlhub._compiler.ir.nests import Opaque
from dlhub._compiler.ir.stages import Axis, Reduction, Stage
from dlhub._compiler.tir.aliases import Stmt
from dlhub._compiler.tir.expressions import by_offsets, loads_in, replaced, uses
from dlhub._compiler.tir.nodes import dtype_of, find
from dlhub._compiler.transforms.rows import may_reorder, row_of


def schedule(step: Opaque, cpu: Processor, inside: Callable[[Stmt, Processor], Stmt]) -> Stmt:
    """`inside` schedules the body of its outermost loop."""
    node = step.statement
    if isinstance(step, Scheduled):
        return node
    if (check := screened(node)) is not None:
        return by_offsets(check)
    if not isinstance(node, tirx.For) or node.kind != tirx.ForKind.SERIAL or node.annotations:
        return by_offsets(node)
    is_shared = cpu.threads and is_transparent(node) and node.loop_var in independent_loops(node)
    body = node.body
    if find(body, tirx.For):
        names, body = with_lengths_named(body)
        body = tirx.stmt_seq(*names, inside(body, cpu.one_thread if is_shared else cpu))
    elif not is_shared and (total := _as_reduction(node, cpu)):
        return total
    else:
        body = by_offsets(body)
    kind = tirx.ForKind.PARALLEL if is_shared else node.kind
    return tirx.For(node.loop_var, node.min, node.extent, kind, body, step=node.step)


def _as_reduction(innermost: Stmt, cpu: Processor) -> Stmt | None:
    """A loop that adds a row's terms to one element, which a scatter around it has chosen."""
    if not isinstance(loop := as_loops(Opaque(innermost)), tirx.For):
        return None
    conditions, store = [loop.extent > 0], loop.body
    while isinstance(store, tirx.IfThenElse) and store.else_case is None:
        conditions, store = [*conditions, store.condition], store.then_case
    if not isinstance(store, tirx.BufferStore) or loads_in(loop.extent):
        return None
    element, total = store.buffer[tuple(store.indices)], ir.Var("total", dtype_of(store.buffer))
    update = replaced(store.value, [(element, total)])
    if uses([conditions, store.indices], loop.loop_var, store.buffer) or uses(update, store.buffer):
        return None
    terms = Reduction((Axis(loop.loop_var, loop.extent),), total, element, update)
    stage = Stage(store.buffer, tuple(store.indices), total, (), terms)
    if not may_reorder(stage) or not row_of(stage):
        return None
    nest = reduction.schedule(stage, cpu.one_thread)
    for condition in reversed(conditions):
        nest = tirx.IfThenElse(condition, nest, None)
    return nest
