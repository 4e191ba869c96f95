"""Products and convolutions with any combiner: a tile of totals for each block, in registers.

The block's threads copy a slice of each operand to shared memory, and each then takes that slice's
terms, in order, for a few rows by a few columns. No term is padded, so any reduction may use it.
"""

from collections.abc import Sequence

from tvm import tirx

from dlhub._compiler.analysis.linear import step_of
from dlhub._compiler.cuda.rules import reduction
from dlhub._compiler.cuda.rules.launching import (
    THREADS,
    barrier,
    coordinates,
    either,
    launch,
    rounded_up,
    shared_buffer,
)
from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.stages import Axis, Stage, joint_extent
from dlhub._compiler.ir.writing import local_buffer, looped
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import loads_in, replaced, substituted, uses
from dlhub._compiler.tir.nodes import dtype_of

_SIDE, _OWN = 16, 4  # a block is 16 by 16 threads, and each has 4 by 4 totals
_TILE = _SIDE * _OWN
_SLICE = 16
_MIN_SIDE = 8  # a thinner product would leave most of each tile empty
_MAX_SLICES = 3  # of operands, so that float64s fit in 48 KiB


def schedule(stage: Stage) -> Stmt | None:
    found = Contraction.of(stage)
    if found is None or len(found.scalars + found.vectors) > _MAX_SLICES:
        return None
    # All the axes that only the column's operands use count as columns.
    columns = [
        a for a in stage.axes if uses(found.vectors, a.var) and not uses(found.scalars, a.var)
    ]
    rows, counts = found.rows, [joint_extent(side) for side in (found.rows, columns)]
    tiles = [Axis.new("tile", rounded_up(count, _TILE)) for count in counts]
    tasks = [*(axis for axis in stage.axes if axis not in (*rows, *columns)), *tiles]

    def body(block: Expr, thread: Expr) -> Stmt:
        starts = [tile.var * _TILE for tile in tiles]
        is_due = block < joint_extent(tasks)
        nest = _tile(
            stage, found, _Side(rows, starts[0], is_due), _Side(columns, starts[1], is_due), thread
        )
        return substituted(nest, coordinates(tasks, block))

    is_wide = tirx.min(*counts) >= _MIN_SIDE
    return either(
        is_wide, lambda: launch(joint_extent(tasks), body), lambda: reduction.schedule(stage)
    )


class _Side:
    """A tile's rows or its columns: some axes, counted as one from `start`."""

    def __init__(self, axes: Sequence[Axis], start: Expr, is_due: Expr) -> None:
        self._axes, self._start, self._is_due = axes, start, is_due

    def at(self, offset: Expr) -> tuple[dict[Expr, Expr], Expr]:
        """The axes' values so far into the tile, and whether that is inside them."""
        point = self._start + offset
        is_inside = tirx.And(self._is_due, point < joint_extent(self._axes))
        return coordinates(self._axes, point), is_inside


def _tile(stage: Stage, found: Contraction, rows: _Side, columns: _Side, thread: Expr) -> Stmt:
    assert stage.reduction
    total, terms = stage.reduction.accumulator, joint_extent(stage.reduced)
    i, j, part = (
        Axis.new("i", _OWN),
        Axis.new("j", _OWN),
        Axis.new("slice", rounded_up(terms, _SLICE)),
    )
    row, column = thread // _SIDE + i.var * _SIDE, thread % _SIDE + j.var * _SIDE
    term = Axis.new("term", tirx.min(terms - part.var * _SLICE, _SLICE))
    copies, held = [], []
    for operands, side, offset in ((found.scalars, rows, row), (found.vectors, columns, column)):
        for operand in operands:
            # The padding spreads a column of the slice over the memory's banks.
            buffer = shared_buffer("operands", dtype_of(operand), _SLICE, _TILE + 1)
            copies.append(_copy(operand, buffer, side, stage.reduced, part.var * _SLICE, thread))
            held.append((operand, buffer[term.var, offset]))
    totals = local_buffer("totals", dtype_of(total), _OWN, _OWN)
    (own_row, has_row), (own_column, has_column) = rows.at(row), columns.at(column)
    places = own_row | own_column | {total: totals[i.var, j.var]}
    places |= coordinates(stage.reduced, part.var * _SLICE + term.var)

    def for_each_total(
        buffer: Buffer, indices: Sequence[Expr], value: Expr, *, is_guarded: bool
    ) -> Stmt:
        store = substituted(tirx.BufferStore(buffer, value, list(indices)), places)
        store = tirx.IfThenElse(tirx.And(has_row, has_column), store, None) if is_guarded else store
        return looped([i, j], store, tirx.ForKind.UNROLLED)

    update = replaced(stage.reduction.update, held)
    products = looped([term], for_each_total(totals, (i.var, j.var), update, is_guarded=False))
    return tirx.stmt_seq(
        *map(tirx.AllocBuffer, (totals, *(load.source for _, load in held))),
        for_each_total(totals, (i.var, j.var), tirx.const(0, dtype_of(total)), is_guarded=False),
        for_each_total(totals, (i.var, j.var), stage.reduction.initial, is_guarded=True),
        looped([part], tirx.stmt_seq(*copies, barrier(), products, barrier())),
        for_each_total(stage.buffer, stage.indices, stage.value, is_guarded=True),
    )


def _copy(
    operand: Expr, buffer: Buffer, side: _Side, terms: Sequence[Axis], start: Expr, thread: Expr
) -> Stmt:
    """A slice of `operand` into `buffer`, with neighbouring threads reading neighbours."""
    sweep = Axis.new("sweep", _SLICE * _TILE // THREADS)
    point = sweep.var * THREADS + thread
    term, offset = point // _TILE, point % _TILE
    if any(step_of(load, terms[-1].var) == 1 for load in loads_in(operand)):
        term, offset = point % _SLICE, point // _SLICE
    places, is_inside = side.at(offset)
    value = substituted(operand, places | coordinates(terms, start + term))
    is_inside = tirx.And(is_inside, start + term < joint_extent(terms))
    value = tirx.if_then_else(is_inside, value, tirx.const(0, dtype_of(operand)))
    return looped([sweep], tirx.BufferStore(buffer, value, [term, offset]), tirx.ForKind.UNROLLED)
