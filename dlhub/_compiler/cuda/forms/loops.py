"""Taking the outer loops off a nest, and putting them around another body."""

from collections.abc import Sequence

from tvm import tirx

from dlhub._compiler.tir.aliases import Stmt
from dlhub._compiler.tir.expressions import constant, loads_in, uses


def outer_loops(nest: Stmt) -> list[Stmt]:
    """The loops around all of `nest`, as far as the sizes fix their bounds."""
    loops: list[Stmt] = []
    while isinstance(nest, tirx.For) and _is_rectangular(nest, loops):
        loops.append(nest)
        nest = nest.body
    return loops


def _is_rectangular(loop: Stmt, outer: Sequence[Stmt]) -> bool:
    bounds = [loop.min, loop.extent]
    is_fixed = not loads_in(bounds) and not uses(bounds, *(each.loop_var for each in outer))
    return is_fixed and (loop.step is None or constant(loop.step) == 1)


def nested(loops: Sequence[Stmt], body: Stmt) -> Stmt:
    for loop in reversed(loops):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)
    return body
