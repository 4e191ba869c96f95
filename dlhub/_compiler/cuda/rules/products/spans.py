"""`Span`: the stretch of a product's rows, columns or terms that one block has in hand."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from dlhub._compiler.cuda.rules.launching import coordinates
from dlhub._compiler.ir.stages import Axis, joint_extent
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, constant, index, substituted


@dataclass(frozen=True)
class Span:
    """`width` points from `start`, along some axes that are counted as one. It may pass the end."""

    axes: Sequence[Axis]
    start: Expr
    width: int

    def left(self, offset: Expr) -> Expr:
        """How many points of the axes there are from `offset` into the span on."""
        return joint_extent(self.axes) - (self.start + offset)

    def has(self, offset: Expr) -> Expr:
        """Whether there is a point so far into the span."""
        count = joint_extent(self.axes)
        is_whole = constant(count) is not None and int(count) % self.width == 0
        return tirx.const(True) if is_whole else self.start + offset < count

    def at(self, offset: Expr) -> dict[Expr, Expr]:
        """The axes' values so far into the span. Past their end, it gives their last point.

        So a load needs no guard, and a thread's loads are all on their way at once.
        """
        point = self.start + offset
        if constant(self.has(offset)) is None:
            point = tirx.min(point, joint_extent(self.axes) - 1)
        return coordinates(self.axes, point)

    def values(self, named: dict[Expr, Expr], offset: Expr) -> dict[Expr, Expr]:
        """Some named expressions of the axes, so far into the span."""
        return {name: substituted(value, self.at(offset)) for name, value in named.items()}

    def inside(self, offset: Expr) -> dict[Expr, Expr]:
        """The axes' values at an offset that it has."""
        return coordinates(self.axes, self.start + offset)


def held(
    values: dict[Expr, Expr], sweep: Axis | None = None
) -> tuple[list[Stmt], dict[Expr, Expr]]:
    """Statements that put some indices in registers for each point of `sweep`, and those registers.

    The CUDA compiler would not move a division out of a loop by itself, and TVM would take minutes
    to find the range of an index with several.
    """
    sweep = sweep or Axis.new("once", 1)
    places = local_buffer("places", INDEX, int(sweep.extent), len(values))
    slots = {name: [sweep.position, index(n)] for n, name in enumerate(values)}
    stores = [tirx.BufferStore(places, values[name], slot) for name, slot in slots.items()]
    statements = [tirx.AllocBuffer(places), unrolled([sweep], tirx.stmt_seq(*stores))]
    return statements, {name: places[tuple(slot)] for name, slot in slots.items()}


def unrolled(axes: Sequence[Axis], body: Stmt) -> Stmt:
    """Loops that the CUDA compiler unrolls, so that the buffers they index stay in registers.

    If TVM unrolled them, it would then simplify every copy of `body`.
    """
    for axis in reversed(axes):
        if constant(axis.extent) == 1:
            body = substituted(body, {axis.var: index(0)})
        else:
            hint = {"pragma_unroll": True}
            body = tirx.For(axis.var, index(0), axis.extent, tirx.ForKind.SERIAL, body, None, hint)
    return body
