"""`Slice`: what some statements do at one point of the axes that they all share.

    for t, j in grid(n, d):                     axes:  j
        h[t + 1, j] = h[t, j] * a[t, j]         body:  for t in range(n):
    for t, j in grid(n, d):               ->               h[t + 1] = h[t] * a[t, j]
        y[t, j] = h[t + 1, j]                          for t in range(n):
                                                           y[t, j] = h[t + 1]

Every buffer that is written has a dimension for each of those axes, and is indexed there by the
axis alone. So the slices share no element, whatever else the statements do.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from dlhub._compiler.analysis.dependences import is_transparent
from dlhub._compiler.ir.coalescing import merged_axes
from dlhub._compiler.ir.nests import Step
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.ir.stores import Resolver
from dlhub._compiler.ir.writing import at_one_point, looped
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import (
    are_equal,
    constant,
    index,
    loads_in,
    substituted,
    uses,
    with_accesses,
)
from dlhub._compiler.tir.nodes import dtype_of, find


@dataclass(frozen=True)
class Slice:
    """`body` runs at each point of `axes`, in any order. Each has its own of what it allocates."""

    axes: tuple[Axis, ...]
    body: Stmt

    @property
    def only_stores(self) -> bool:
        """Whether it reads nothing that it writes, and has one statement for each such buffer."""
        buffers = [buffer for buffer, _ in _shared_accesses(self.body)]
        return len(set(buffers)) == len(buffers)

    def then(self, other: "Slice") -> "Slice | None":
        """Both in turn at each point, if neither needs what the other writes at another."""
        both = Slice(self.axes, tirx.stmt_seq(self.body, other.body))
        return both if both.dimensions() is not None else None

    def dimensions(self) -> dict[Buffer, tuple[int, ...]] | None:
        """The dimension that each axis indexes in each written buffer. None if that varies."""
        found: dict[Buffer, tuple[int, ...]] = {}
        for buffer, indices in _shared_accesses(self.body):
            places = {position: d for d, position in enumerate(indices)}
            own = tuple(places.get(axis.var, -1) for axis in self.axes)
            if -1 in own or found.setdefault(buffer, own) != own:
                return None
        return found

    def coalesced(self) -> "Slice":
        """It with neighbouring axes merged where they can be. An index may then pass its size."""
        axes, dropped = merged_axes(self.axes, _evaluated(self.body))
        return Slice(axes, substituted(self.body, dict.fromkeys(dropped, index(0))))

    def owning(self, private: Collection[Buffer]) -> "Slice":
        """It with its own part of each of the `private` buffers, which nothing else uses."""
        parts = {}
        for buffer, dropped in (self.dimensions() or {}).items():
            if buffer in private:
                kept = [d for d in range(len(buffer.ty.shape)) if d not in dropped]
                shape = [index(buffer.ty.shape[d]) for d in kept]
                scope = "global" if kept else "local"
                part = tirx.decl_buffer(
                    shape or [index(1)], dtype_of(buffer), buffer.name, scope=scope
                )
                parts[buffer] = part, kept

        def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
            if buffer not in parts:
                return buffer, indices
            part, kept = parts[buffer]
            return part, [indices[d] for d in kept] or [index(0)]

        allocations = (tirx.AllocBuffer(part) for part, _ in parts.values())
        return Slice(self.axes, tirx.stmt_seq(*allocations, with_accesses(self.body, place)))


def as_loops(step: Step) -> Stmt | None:
    """A step as plain loops from 0, with 64-bit indices. None if it does more than loops can."""
    if isinstance(step, Stage):
        return looped(step.axes, at_one_point(step))
    nest = step.statement
    is_plain = isinstance(nest, tirx.For) and is_transparent(nest) and not find(nest, tirx.While)
    if not is_plain or not all(map(_counts_up, find(nest, tirx.For))):
        return None
    if any(constant(size) is None for buffer in _allocated(nest) for size in buffer.ty.shape):
        return None
    return _widened(nest, Resolver())


def shared_axes(nest: Stmt) -> Slice:
    """`nest` as a slice along all the axes that it has. There may be none."""
    whole = Slice((), nest)
    for loop in _candidates(nest):
        axis = Axis.new(loop.loop_var.name, _without_floor(loop.extent))
        whole = _along(whole, loop.loop_var, axis) or whole
    return whole


def along(nest: Stmt, axes: Sequence[Axis]) -> Iterator[Slice]:
    """Each way to take `nest` as a slice along these axes."""
    if not axes:
        yield Slice((), nest)
        return
    for outer in along(nest, axes[:-1]):
        for loop in _candidates(outer.body):
            if found := _along(outer, loop.loop_var, axes[-1]):
                yield found


def _along(whole: Slice, variable: Expr, axis: Axis) -> Slice | None:
    """`whole` without the loop of `variable`, and without those that index the same dimensions."""
    loops = {loop.loop_var: loop for loop in find(whole.body, tirx.For)}
    accesses, chosen, count = list(_shared_accesses(whole.body)), {variable}, 0
    while count < (count := len(chosen)):
        places = {(b, d) for b, indices in accesses for d, i in enumerate(indices) if i in chosen}
        chosen |= {i for b, indices in accesses for d, i in enumerate(indices) if (b, d) in places}
    inner = [*loops, *(each.var for each in (*whole.axes, *find(whole.body, tirx.Bind)))]
    if not chosen <= loops.keys() or loads_in(axis.extent) or uses(axis.extent, *inner):
        return None
    taken = [loops[each] for each in chosen]
    if not all(are_equal(_without_floor(loop.extent), axis.extent) for loop in taken):
        return None
    # One of them is around each store and each allocation, and none is around another.
    inside = find([loop.body for loop in taken], tirx.For, tirx.BufferStore, tirx.AllocBuffer)
    if not set(inside).issuperset(find(whole.body, tirx.BufferStore, tirx.AllocBuffer)):
        return None
    if not set(inside).isdisjoint(taken):
        return None

    def opened(loop: Stmt) -> Stmt:
        return loop.body if loop.loop_var in chosen else loop

    body = tvm_ffi.structural_map(whole.body, (tirx.For, opened))
    found = Slice((*whole.axes, axis), substituted(body, dict.fromkeys(chosen, axis.var)))
    return found if found.dimensions() is not None else None


def _candidates(nest: Stmt) -> list[Stmt]:
    """The loops that index the dimensions of the first buffer that `nest` writes, in order."""
    loops = {loop.loop_var: loop for loop in find(nest, tirx.For)}
    own = _allocated(nest)
    stores = [store for store in find(nest, tirx.BufferStore) if store.buffer not in own]
    return [loops[i] for store in stores[:1] for i in dict.fromkeys(store.indices) if i in loops]


def _shared_accesses(body: Stmt) -> Iterable[tuple[Buffer, list[Expr]]]:
    """Each load and store of the buffers that `body` writes and doesn't allocate."""
    stores = find(body, tirx.BufferStore)
    written = {store.buffer for store in stores} - _allocated(body)
    found = [(x.buffer, x.indices) for x in stores] + [
        (x.source, x.indices) for x in loads_in(body)
    ]
    return [(buffer, list(indices)) for buffer, indices in found if buffer in written]


def _evaluated(body: Stmt) -> list[Expr]:
    """Every expression in `body`, and the element that each store writes."""
    stores = find(body, tirx.BufferStore)
    return [
        *(store.buffer[tuple(store.indices)] for store in stores),
        *(node.value for node in (*stores, *find(body, tirx.Bind))),
        *(loop.extent for loop in find(body, tirx.For)),
        *(branch.condition for branch in find(body, tirx.IfThenElse)),
    ]


def _allocated(body: Stmt) -> set[Buffer]:
    return {node.buffer for node in find(body, tirx.AllocBuffer)}


def _without_floor(extent: Expr) -> Expr:
    """`max(n, 0)` gives a loop the same iterations as `n`."""
    return extent.a if isinstance(extent, tirx.Max) and constant(extent.b) == 0 else extent


def _counts_up(loop: Stmt) -> bool:
    is_plain = loop.kind == tirx.ForKind.SERIAL and not loop.annotations
    return is_plain and constant(loop.min) == 0 and (loop.step is None or constant(loop.step) == 1)


def _widened(node: IrNode, names: Resolver) -> Stmt:
    if isinstance(node, tirx.For):
        axis = Axis.new(node.loop_var.name, names.index(node.extent))
        names.values[node.loop_var] = axis.var
        return looped([axis], _widened(node.body, names))
    if isinstance(node, tirx.SeqStmt):
        return tirx.stmt_seq(*(_widened(each, names) for each in node.seq))
    if isinstance(node, tirx.IfThenElse):
        cases = (each and _widened(each, names) for each in (node.then_case, node.else_case))
        return tirx.IfThenElse(names.resolved(node.condition), *cases)
    if isinstance(node, tirx.BufferStore):
        indices = [*map(names.index, node.indices)]
        return tirx.BufferStore(node.buffer, names.resolved(node.value), indices)
    if isinstance(node, tirx.Bind):
        return tirx.Bind(node.var, names.resolved(node.value))
    return node
