"""Reads a nest of plain loops as stages, where that provably keeps its meaning."""

from collections.abc import Sequence
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import is_independent, is_transparent
from dlhub._compiler.ir.stages import Axis, Fold, Stage
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.indices import (
    COMPARISONS,
    are_equal,
    conjuncts,
    constant,
    index,
    loads_in,
    offset_of,
    product,
    same,
    substituted,
    uses,
    wide,
    with_accesses,
    with_loads,
)
from dlhub._compiler.tir.nodes import dtype_of, find


class _Unreadable(Exception):
    """The nest is no sequence of stages."""


def read_stages(nest: Stmt) -> tuple[list[Stage], list[Buffer]] | None:
    """The stages of `nest`, and the buffers that they need in place of its local variables."""
    buffers: list[Buffer] = []
    try:
        return (_read(nest, [], buffers), buffers) if is_transparent(nest) else None
    except _Unreadable:
        return None


def joined(first: Stage, then: Stage) -> Stage | None:
    """One stage, if `first` only sets the elements that `then` goes on to reduce into."""
    if first.fold or not then.fold or len(first.axes) != len(then.axes):
        return None
    pairs = list(zip(first.axes, then.axes, strict=True))
    first = first.substituted({a.var: b.var for a, b in pairs})
    if not same(first.element, then.element) or not all(
        are_equal(a.extent, b.extent) for a, b in pairs
    ):
        return None
    start = with_loads(then.fold.start, then.buffer, lambda load: first.value)
    return replace(then, fold=replace(then.fold, start=start))


def _read(node: Stmt, loops: list[Stmt], buffers: list[Buffer]) -> list[Stage]:
    if isinstance(node, tirx.For):
        is_counted = node.kind == tirx.ForKind.SERIAL and constant(node.min) == 0
        is_ragged = loads_in(node.extent) or uses(node.extent, *(x.loop_var for x in loops))
        if not is_counted or is_ragged or (node.step is not None and constant(node.step) != 1):
            raise _Unreadable
        return _read(node.body, [*loops, node], buffers)
    if (store := _as_store(node)) is not None:
        return [_stage(store, loops)]
    if not isinstance(node, tirx.SeqStmt):
        raise _Unreadable
    if updates := _updates(node.seq):
        return [_stage(update, loops) for update in updates]
    folds = [_started_in_first_turn(*pair, loops) for pair in _by_total(*node.seq)]
    if folds and all(folds):
        return list(filter(None, folds))
    # Each statement gets loops of its own, which is the same only if no turn needs another.
    if not all(map(is_independent, loops)):
        raise _Unreadable
    stages, rest = [], list(node.seq)
    while rest:
        first, *rest = rest
        if isinstance(first, tirx.AllocBuffer):
            rest = list(_with_one_for_each_turn(first.buffer, rest, loops, buffers))
        else:
            stages += _read(first, loops, buffers)
    return stages


def _as_store(node: Stmt) -> Stmt | None:
    """`node` as one store, if it writes the same element whichever way it branches."""
    if isinstance(node, tirx.IfThenElse):
        then, other = _as_store(node.then_case), _as_store(node.else_case)
        if then is None or other is None:
            return None
        if not same([then.buffer, then.indices], [other.buffer, other.indices]):
            return None
        value = tirx.if_then_else(node.condition, then.value, other.value)
        return tirx.BufferStore(then.buffer, value, then.indices)
    return node if isinstance(node, tirx.BufferStore) else None


def _updates(statements: Sequence[Stmt]) -> list[Stmt]:
    """A store for each total of a reduction that names them first, if none needs another."""
    names, stores = statements[: len(statements) // 2], statements[len(statements) // 2 :]
    if [type(x) for x in statements] != [tirx.Bind] * len(names) + [tirx.BufferStore] * len(names):
        return []
    updates = [substituted(store, {x.var: x.value}) for x, store in zip(names, stores, strict=True)]
    for update in updates:
        others = [other.buffer for other in updates if other is not update]
        if uses(update, *others, *(name.var for name in names)):
            return []
    return updates


def _by_total(first: Stmt, *rest: Stmt) -> list[tuple[Stmt, Stmt]]:
    """`if k == 0: ...` and what follows it, as one such pair for each total."""
    if not isinstance(first, tirx.IfThenElse) or first.else_case is not None:
        return []
    if len(rest) == 1:
        return [(first, rest[0])]
    starts, updates = tirx.stmt_list(first.then_case), _updates(rest)
    if len(starts) != len(updates) or loads_in(first):
        return []
    pairs = zip(starts, updates, strict=True)
    return [(tirx.IfThenElse(first.condition, start, None), update) for start, update in pairs]


def _started_in_first_turn(first: Stmt, then: Stmt, loops: list[Stmt]) -> Stage | None:
    """The stage of `if k == 0: y = start` followed by `y = update`."""
    start, update = _as_store(first.then_case), _as_store(then)
    if start is None or update is None:
        return None
    reducing = [loop for loop in loops if not uses(update.indices, loop.loop_var)]
    variables = [loop.loop_var for loop in reducing]
    tested = [
        part.a if truth and isinstance(part, tirx.EQ) and constant(part.b) == 0 else None
        for part, truth in conjuncts(first.condition)
    ]
    if set(tested) != set(variables) or uses(start, *variables):
        return None
    if not same([start.buffer, start.indices], [update.buffer, update.indices]):
        return None
    # With no turn at all, the element keeps what it held.
    runs = tirx.all(*(loop.extent > 0 for loop in reducing))
    held = tirx.BufferLoad(update.buffer, update.indices)
    return _stage(update, loops, tirx.if_then_else(runs, start.value, held))


def _with_one_for_each_turn(
    variable: Buffer, rest: Sequence[Stmt], loops: list[Stmt], buffers: list[Buffer]
) -> Sequence[Stmt]:
    if any(constant(size) != 1 for size in variable.ty.shape):
        raise _Unreadable
    shape = [tirx.max(wide(loop.extent), index(0)) for loop in loops]
    buffers.append(expanded := tirx.decl_buffer(shape, dtype_of(variable), variable.name))

    def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        if buffer.same_as(variable):
            return expanded, [loop.loop_var for loop in loops]
        return buffer, indices

    return [with_accesses(statement, place) for statement in rest]


def _stage(store: Stmt, loops: list[Stmt], start: Expr | None = None) -> Stage:
    element = tirx.BufferLoad(store.buffer, store.indices)
    start = element if start is None else start
    if not all(same(load, element) for load in loads_in([store, start], store.buffer)):
        raise _Unreadable
    nest, spatial = store, [loop for loop in loops if uses(store.indices, loop.loop_var)]
    for loop in reversed(spatial):
        nest = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, nest)
        if not is_independent(nest):
            raise _Unreadable
    if loads_in(store.indices):
        raise _Unreadable

    def dimension(loop: Stmt) -> int:
        return max(d for d, position in enumerate(store.indices) if uses(position, loop.loop_var))

    axes = {loop.loop_var: Axis.new(loop.loop_var.name, wide(loop.extent)) for loop in loops}
    renamed = {var: axis.var.astype(dtype_of(var)) for var, axis in axes.items()}
    own = tuple(axes.pop(loop.loop_var) for loop in sorted(spatial, key=dimension))
    stage = Stage(store.buffer, tuple(store.indices), store.value, own)
    if axes:
        total = ir.Var("total", dtype_of(store.buffer))
        update = with_loads(store.value, store.buffer, lambda load: total)
        stage = replace(stage, value=total, fold=Fold(tuple(axes.values()), total, start, update))
    return _without_wrapping(stage.mapped(lambda node: _widened(substituted(node, renamed))))


def _without_wrapping(stage: Stage) -> Stage:
    """topi's reshape takes its first index modulo a size that it can't reach."""

    def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        first, pair = next(iter(indices), None), (buffer, stage.buffer)
        if not isinstance(first, tirx.FloorMod) or any(each.ty.strides for each in pair):
            return buffer, indices
        bare = [first.a, *indices[1:]]
        is_reshape = (
            same(first.b, wide(buffer.ty.shape[0]))
            and are_equal(offset_of(buffer, bare), offset_of(stage.buffer, stage.indices))
            and are_equal(*(product(map(wide, each.ty.shape)) for each in pair))
        )
        return buffer, bare if is_reshape else indices

    return stage.with_values(lambda value: with_accesses(value, place))


def _widened(root: IrNode) -> IrNode:
    """Tiles reach past a size before they are cut to it, so indices must have room to spare."""

    def compared(node: Expr) -> Expr:
        if dtype_of(node.a) not in ("int32", "int64") or find(node, ir.TensorLoad, ir.Call):
            return node
        return type(node)(wide(node.a), wide(node.b))

    root = tvm_ffi.structural_map(root, (COMPARISONS, compared))
    return with_accesses(root, lambda buffer, indices: (buffer, list(map(wide, indices))))
