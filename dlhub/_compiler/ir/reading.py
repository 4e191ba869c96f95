"""From TIR to the one form. Each store gets loops of its own, where that keeps the meaning.

    for i in range(n):                  total[i] = 0                     a map over i
        total = 0                       total[i] = total[i] + x[i, k]    a reduction over k
        for k in range(m):       ->     y[i] = sqrt(total[i])            a map over i
            total = total + x[i, k]
        y[i] = sqrt(total)

A statement that can't be taken apart so stays `Opaque`, and its neighbours are read all the same.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.dependences import separating_loops
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.analysis.regions import fills
from dlhub._compiler.ir.histories import with_histories
from dlhub._compiler.ir.nests import Nest, Opaque
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, StageKind
from dlhub._compiler.ir.stores import Groups, Resolver, Stores, UnreadableError, places_of
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.dtypes import INDEX_TYPES
from dlhub._compiler.tir.expressions import (
    constant,
    loads_in,
    replaced,
    same,
    uses,
    with_accesses,
    with_loads,
)
from dlhub._compiler.tir.nodes import assigned_once, buffers_in, dtype_of, is_pure, sizes_in
from dlhub._compiler.tir.scopes import Scope


def outermost(body: Stmt) -> tuple[list[Stmt], list[Buffer]]:
    """The outermost statements of a function's or a loop's body, and the buffers that it makes."""
    buffers: list[Buffer] = []
    while isinstance(body, s_tir.SBlockRealize) and _only_groups(body):
        buffers, body = [*buffers, *body.block.alloc_buffers], body.block.body
    statements = without_named_sizes(body)
    buffers += [each.buffer for each in statements if isinstance(each, tirx.AllocBuffer)]
    return [each for each in statements if not isinstance(each, tirx.AllocBuffer)], buffers


def without_named_sizes(body: Stmt) -> list[Stmt]:
    """The statements of `body`, with each name such as `half = n // 2` replaced by its value."""
    found, rest, names = list[Stmt](), list(tirx.stmt_list(body)), assigned_once(body)
    while rest:
        first, *rest = rest
        if isinstance(first, tirx.BufferStore) and first.buffer in names and _is_size(first.value):
            found = [each for each in found if not uses(each, first.buffer)]
            rest = list(replaced(rest, [(x, first.value) for x in loads_in(rest, first.buffer)]))
        else:
            found.append(first)
    return found


def read_nests(
    statements: Sequence[Stmt],
    scratch: Collection[Buffer],
    names: Resolver | None = None,
    *,
    histories: bool = False,
) -> Iterator[Nest | Opaque]:
    """Each statement in the one form. Nothing but these statements uses the `scratch` buffers.

    With `histories`, a recurrence is read as histories.py describes, for its derivative. So is
    a loop whose bounds come from an array, whose axis is then ragged.
    """
    users = Counter(buffer for statement in statements for buffer in buffers_in(statement))
    private = {buffer for buffer in scratch if users[buffer] == 1}
    for statement in statements:
        try:
            yield _nest(statement, private, names or Resolver(), histories)
        except UnreadableError as error:
            yield Opaque(statement, error.reason, error.culprit)


def _only_groups(realize: Stmt) -> bool:
    """Whether it is a root block."""
    block = realize.block
    is_bare = not block.iter_vars and not block.match_buffers and block.init is None
    return is_bare and constant(realize.predicate) == 1


def _is_size(value: Expr) -> bool:
    return dtype_of(value) in INDEX_TYPES and is_pure(value) and not loads_in(value)


def _nest(statement: Stmt, private: set[Buffer], names: Resolver, histories: bool) -> Nest:
    if isinstance(statement, tirx.Bind):
        raise UnreadableError("it names a value for the statements that follow", statement)
    stores = Stores(statement, names, ragged=histories)
    ranges, groups = Ranges([*map(stores.names.index, sizes_in(statement))]), stores.groups
    used = dict.fromkeys(b for g in groups for s in g for b in buffers_in([s.element, s.loads]))
    temporaries, is_tuned = [], stores.is_tuned
    for buffer in (each for each in used if each in private or each in stores.allocated):
        axes = stores.allocated.get(buffer, ())
        shape = [*map(stores.names.index, buffer.ty.shape)]
        axes += _refilling(buffer, shape, [*itertools.chain(*groups)], axes, ranges)
        if axes or buffer in stores.allocated:
            is_tuned |= any(constant(size) != 1 for size in buffer.ty.shape)
            expanded, groups = _expanded(buffer, shape, axes, groups, ranges)
            temporaries.append(expanded)
    groups, ahead = _with_starts_apart(groups), list[Buffer]()
    if histories:
        groups, ahead = with_histories(groups, stores.names, ranges)
    is_ragged = any(axis.is_ragged for group in groups for axis in group[0].axes)
    if is_ragged and (ahead or loads_in([buffer.ty.shape for buffer in temporaries])):
        raise UnreadableError("the length of the loop is not fixed by the sizes")
    _check_order(groups, ranges)
    stages = tuple(stage for group in groups for stage in _stages(group, ranges))
    return Nest(statement, stages, tuple(temporaries), is_tuned, tuple(ahead))


def _refilling(
    buffer: Buffer, shape: list[Expr], stores: list[Stage], outer: tuple[Axis, ...], ranges: Ranges
) -> tuple[Axis, ...]:
    """The loops, inside `outer`, in each of whose iterations `buffer` is first filled anew."""
    first, *others = (store for store in stores if buffer in store.reads | store.writes)
    shared = [axis for axis in first.axes if all(axis in other.axes for other in others)]
    shared = [axis for axis in shared if axis not in outer and not uses(first.indices, axis.var)]
    if not shared or not others or first.guards or buffer in first.reads:
        return ()
    own = [axis for axis in first.axes if axis not in (*outer, *shared)]
    return tuple(shared) if fills(shape, first.indices, own, Scope(first.axes), ranges) else ()


def _expanded(
    buffer: Buffer, shape: list[Expr], axes: tuple[Axis, ...], groups: Groups, ranges: Ranges
) -> tuple[Buffer, Groups]:
    """A buffer with a copy of `buffer` for each point of `axes`, and the stores that use it."""
    if uses(shape, *(axis.var for axis in axes)) or loads_in(shape):
        raise UnreadableError(f"the size of {buffer.name} is not fixed by the sizes")
    kept = [axis for axis, size in enumerate(shape) if constant(size) != 1]
    counts = [
        a.extent if ranges.proves(a.extent >= 0, Scope()) else tirx.max(a.extent, 0) for a in axes
    ]
    new = tirx.decl_buffer([*counts, *(shape[i] for i in kept)], dtype_of(buffer), buffer.name)

    def place(old: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        if not old.same_as(buffer):
            return old, indices
        return new, [*(axis.var for axis in axes), *(indices[axis] for axis in kept)]

    return new, [[s.mapped(lambda x: with_accesses(x, place)) for s in group] for group in groups]


def _with_starts_apart(groups: Groups) -> Groups:
    """Each `if k == 0: y[i] = 0` that precedes the updates of `y`, taken out of its loop."""
    result: Groups = []
    for group in groups:
        store, first = group[0], dict[Axis, Expr]()
        for test in store.conditions:
            if isinstance(test, tirx.EQ) and constant(test.b) == 0:
                first |= {axis: test for axis in store.axes if axis.var.same_as(test.a)}
        guards = tuple(g for g in store.guards if g.condition not in set(first.values()))
        start = replace(store, axes=tuple(a for a in store.axes if a not in first), guards=guards)
        earlier = [s for each in result for s in each if not first.keys().isdisjoint(s.axes)]
        is_apart = not uses([start.element, start.value, start.conditions], *(a.var for a in first))
        if first and is_apart and not group[1:] and not any(_meet(s, store) for s in earlier):
            runs = tirx.all(*(axis.extent > 0 for axis in first))  # else the element is kept
            group = [replace(start, value=tirx.if_then_else(runs, start.value, start.element))]
        result.append(group)
    return result


def _meet(a: Stage, b: Stage) -> bool:
    return a.buffer in b.reads | b.writes or b.buffer in a.reads


def _check_order(groups: Groups, ranges: Ranges) -> None:
    """Stores that share a loop may each have it to themselves if its iterations share nothing."""
    for writers, others in itertools.permutations(groups, 2):
        for writer, other in itertools.product(writers, others):
            shared = {axis.var for axis in writer.axes if axis in other.axes}
            if shared and (places := places_of(other, writer.buffer)):
                written = (writer.indices, Scope(writer.axes))
                if not shared <= separating_loops([written, *places], ranges):
                    reason = f"{writer.buffer.name} passes from one iteration of a loop to another"
                    raise UnreadableError(reason, other.statement)


def _stages(group: list[Stage], ranges: Ranges) -> list[Stage]:
    """Stores that are made at once, as stages. Each carries along the others that it reads."""
    stages = {store.buffer: _classified(store, ranges) for store in group}
    needs = {store.buffer: store.reads & stages.keys() - store.writes for store in group}
    if len(stages) == len(group) and not any(needs.values()):
        return list(stages.values())
    reductions = {
        b: s.reduction for b, s in stages.items() if s.kind is StageKind.REDUCTION and s.reduction
    }
    places = [indices for s in group for buffer in stages for indices, _ in places_of(s, buffer)]
    for _ in group:
        needs = {b: own.union(*map(needs.__getitem__, own)) - {b} for b, own in needs.items()}
    # Each starts from what the others' buffers hold, so it must come before them.
    is_circular = any(buffer in needs[other] for buffer, own in needs.items() for other in own)
    is_alike = all(same(list(indices), list(places[0])) for indices in places)
    if len(reductions) < len(group) or is_circular or not is_alike:
        raise UnreadableError("its stores depend on each other", group[0].statement)

    def on_accumulators(reduction: Reduction) -> Reduction:
        held = [(stages[buffer].element, each.accumulator) for buffer, each in reductions.items()]
        return replace(reduction, update=replaced(reduction.update, held))

    def joint(buffer: Buffer) -> Stage:
        companions = tuple(on_accumulators(r) for b, r in reductions.items() if b in needs[buffer])
        reduction = replace(on_accumulators(reductions[buffer]), companions=companions)
        return replace(stages[buffer], reduction=reduction)

    return [joint(buffer) for buffer in sorted(stages, key=lambda buffer: -len(needs[buffer]))]


def _classified(store: Stage, ranges: Ranges) -> Stage:
    """A store with its loops sorted into those that are independent and those that run in order."""
    places, element = places_of(store, store.buffer), store.element
    independent = separating_loops(places, ranges)
    own = [axis for axis in store.axes if uses(store.indices, axis.var)]
    in_place = None
    if not all(same(list(indices), list(store.indices)) for indices, _ in places):
        in_place = StageKind.SCAN
    elif loads_in(store.indices) or not independent.issuperset(axis.var for axis in own):
        in_place = StageKind.SCATTER

    def dimension(axis: Axis) -> int:
        return max(d for d, position in enumerate(store.indices) if uses(position, axis.var))

    outer = itertools.takewhile(lambda axis: axis.var in independent, store.axes)
    axes = tuple(outer if in_place else sorted(own, key=dimension))
    if not (ordered := tuple(axis for axis in store.axes if axis not in axes)) and not in_place:
        return replace(store, axes=axes)
    total = ir.Var("total", dtype_of(store.buffer))
    update = with_loads(store.value, store.buffer, lambda x: total if same(x, element) else x)
    reduction = Reduction(ordered, total, element, update)
    return replace(store, value=total, axes=axes, reduction=reduction, in_place=in_place)
