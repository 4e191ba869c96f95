"""The last resort, for loops that are no stage: threads where they are independent."""

from collections.abc import Callable

from tvm import tirx

from dlhub._compiler.analysis.dependences import independent_loops, is_transparent
from dlhub._compiler.cpu.schedule.checks import screened
from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.ragged import with_lengths_named
from dlhub._compiler.cpu.schedule.strips import Scheduled
from dlhub._compiler.ir.nests import Opaque
from dlhub._compiler.tir.aliases import Stmt
from dlhub._compiler.tir.expressions import by_offsets
from dlhub._compiler.tir.nodes import find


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
    else:
        body = by_offsets(body)
    kind = tirx.ForKind.PARALLEL if is_shared else node.kind
    return tirx.For(node.loop_var, node.min, node.extent, kind, body, step=node.step)
