"""`Sort`: a stable argsort, which is known by the mark that ops/primitives.py puts on its loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from dlhub._compiler.ir.nests import Opaque
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.ops.primitives import SORTED_AXIS
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import are_equal, loads_in, wide
from dlhub._compiler.tir.nodes import buffers_in, find


@dataclass(frozen=True, eq=False)
class Sort:
    """At each point of `axes`, the positions `along` one more axis in the order of their `key`.

    The first `count` of them go to `element`, whose index along that axis is their rank.
    """

    axes: tuple[Axis, ...]
    along: Axis
    key: Expr
    element: Expr
    count: Expr

    @staticmethod
    def of(step: Opaque) -> "Sort | None":
        marked = [x for x in find(step.statement, tirx.For) if SORTED_AXIS in x.annotations]
        if len(marked) != 1 or len(step.writes) != 2 or len(step.reads - step.writes) != 1:
            return None
        (keys,), axis = step.reads - step.writes, int(marked[0].annotations[SORTED_AXIS])
        order = find(step.statement, tirx.BufferStore)[-1].buffer
        axes = [Axis.new("i", wide(size)) for size in keys.ty.shape]
        place, along = tuple(each.var for each in axes), axes.pop(axis)
        return Sort(tuple(axes), along, keys[place], order[place], wide(order.ty.shape[axis]))

    @property
    def reads(self) -> set[Buffer]:
        return set(buffers_in(self.key))

    @property
    def writes(self) -> set[Buffer]:
        return {self.element.source}

    def mapped(self, change: Callable[[Expr], Expr]) -> "Sort":
        return replace(self, key=change(self.key))

    def for_readers(self, readers: Sequence[object]) -> "Sort":
        """It with no more positions than the only forms that read them need, as for a top-k."""
        dimension = next(d for d, i in enumerate(self.element.indices) if i.same_as(self.along.var))
        needed = []
        for reader in readers:
            if not isinstance(reader, Stage):
                return self
            extents = {axis.var: axis.extent for axis in (*reader.axes, *reader.reduced)}
            loads = loads_in(reader.loads, self.element.source)
            needed += [extents.get(load.indices[dimension]) for load in loads]
        if not needed or not all(
            each is not None and are_equal(each, needed[0]) for each in needed
        ):
            return self
        return (
            self
            if are_equal(self.count, needed[0])
            else replace(self, count=tirx.min(self.count, needed[0]))
        )
