"""Computes a cheap map inside the one loop that reads it, where that loop is no stage.

Before:  t[i] = float64(x[i]);  y[i] = y[i - 1] + t[i]
After:   y[i] = y[i - 1] + float64(x[i])
"""

from collections.abc import Sequence

from tvm import tirx

from dlhub._compiler.analysis.dependences import is_transparent
from dlhub._compiler.arithmetic.sealing import functions_in
from dlhub._compiler.ir.nests import Opaque, Step
from dlhub._compiler.ir.stages import Stage
from dlhub._compiler.tir.aliases import Buffer
from dlhub._compiler.tir.expressions import distinct, index, loads_in, replaced, same, substituted
from dlhub._compiler.tir.nodes import find


def with_operands_inlined(given: Sequence[Step], temporaries: set[Buffer]) -> list[Step]:
    steps = list(given)
    for at in reversed(range(len(steps))):
        producer = steps[at]
        if not isinstance(producer, Stage) or producer.buffer not in temporaries:
            continue
        users = [i for i, each in enumerate(steps) if producer.buffer in each.reads | each.writes]
        if len(users) != 2 or users[0] != at or not isinstance(reader := steps[users[1]], Opaque):
            continue
        changed = {buffer for each in steps[at : users[1] + 1] for buffer in each.writes}
        if changed.isdisjoint(producer.reads) and (both := _inlined(producer, reader)):
            steps[users[1]] = both
            del steps[at]
    return steps


def _inlined(producer: Stage, reader: Opaque) -> Opaque | None:
    """None unless each iteration of `reader` reads an element of its own."""
    nest, points = reader.statement, [axis.var for axis in producer.axes]
    if producer.reduction or producer.guards or functions_in(producer.value):
        return None
    if not is_transparent(nest) or producer.buffer in reader.writes:
        return None
    loads = distinct(loads_in(nest, producer.buffer))
    loops = {loop.loop_var for loop in find(nest, tirx.For)}
    if (
        len(loads) != 1
        or set(loads[0].indices) != loops
        or not same(list(producer.indices), points)
    ):
        return None
    places = dict(zip(points, map(index, loads[0].indices), strict=True))
    return Opaque(replaced(nest, [(loads[0], substituted(producer.value, places))]))
