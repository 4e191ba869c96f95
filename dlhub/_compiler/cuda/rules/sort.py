"""A stable merge sort: up to 2,048 keys in one launch, and one more launch for each doubling.

Each thread sorts 8 keys in its registers, and sorted stretches are then merged in pairs: first in a
block's shared memory, and then between two copies in global memory. In a merge, each thread bisects
to find where its 8 results begin in the two stretches, and takes them in order from there.

Where only the first few are wanted, as in a top-k, each stretch keeps only so many.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm import ir, tirx

from dlhub._compiler.cuda.forms.sorts import Sort
from dlhub._compiler.cuda.rules.launching import (
    THREADS,
    barrier,
    for_each_point,
    log2_up,
    rounded_up,
    shared_buffer,
    when,
    with_names,
)
from dlhub._compiler.cuda.rules.monoids import State, States
from dlhub._compiler.cuda.rules.products.spans import unrolled
from dlhub._compiler.cuda.rules.runs import Run
from dlhub._compiler.cuda.rules.teams import Team, Teams
from dlhub._compiler.ir.stages import Axis, joint_extent, point_of
from dlhub._compiler.ir.writing import local_buffer, looped
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, constant, index, substituted
from dlhub._compiler.tir.nodes import dtype_of

_LANES = 8
_TILE = THREADS * _LANES
_BANKS = 32


class _Stretch(NamedTuple):
    """Neighbouring entries that are sorted. An entry is a key and the position it came from."""

    start: Expr
    length: Expr


def schedule(sort: Sort) -> Stmt:
    tile = Axis.new("tile", rounded_up(sort.along.extent, _TILE))
    room = 2 * joint_extent([*sort.axes, sort.along]) * index(tile.extent > 1)
    copies = States([tirx.decl_buffer([room], x, "sorted") for x in (dtype_of(sort.key), INDEX)])
    level = Axis.new("level", log2_up(tile.extent, 62))

    def store(merges: Expr, position: Expr, entry: State) -> Stmt:
        """Where an entry goes after so many merges in global memory."""
        place = substituted(list(sort.element.indices), {sort.along.var: position})
        final = tirx.BufferStore(
            sort.element.source, entry[1].astype(dtype_of(sort.element)), place
        )
        if constant(level.extent) == 0:
            return final
        kept = copies.set(entry, _place(sort, merges, position))
        return tirx.IfThenElse(tirx.EQ(merges, level.extent), final, kept)

    log = log2_up(rounded_up(sort.along.extent, _LANES), THREADS.bit_length() - 1)
    teams = Teams((*sort.axes, tile), log, are_interleaved=False)
    tiles = teams.launch(lambda team: _in_tile(sort, team, tile.var * _TILE, store))
    if constant(level.extent) == 0:
        return tiles
    return tirx.stmt_seq(
        *copies.allocations, tiles, looped([level], _level(sort, copies, level.var, store))
    )


def _place(sort: Sort, merges: Expr, position: Expr) -> Expr:
    side = Axis.new("side", 2)
    place = point_of([side, *sort.axes, sort.along])
    return substituted(place, {side.var: merges & 1, sort.along.var: position})


def _in_tile(sort: Sort, team: Team, start: Expr, store: Callable[..., Stmt]) -> Stmt:
    """Keys past the end of the row are the largest there are. Stability keeps them last."""
    dtypes, lane = (dtype_of(sort.key), "int32"), Axis.new("lane", _LANES)
    own = States([local_buffer("own", dtype, _LANES) for dtype in dtypes])
    held = States([shared_buffer("held", dtype, _TILE + _TILE // _BANKS) for dtype in dtypes])
    offset, keys = team.member * _LANES, own.buffers[0]
    run = Run(sort.along, start + offset, _LANES, {})
    run.load([sort.key])
    taking = when(run.exists, tirx.BufferStore(keys, sort.key, [run.lane]))
    largest = [tirx.max_value(dtypes[0]), (offset + lane.var).astype("int32")]

    def spread(slot: Expr) -> Expr:
        """So that neighbouring threads, which are 8 entries apart, use different banks."""
        return slot + (slot >> tirx.const(_BANKS.bit_length() - 1, dtype_of(slot)))

    rounds = Axis.new("round", team.teams.log)
    width, first = (
        (index(_LANES) << rounds.var).astype("int32"),
        (team.thread * _LANES).astype("int32"),
    )
    pair = first & -(2 * width)
    halves = _Stretch(pair, width), _Stretch(pair + width, width)
    merging = tirx.stmt_seq(
        unrolled([lane], held.set(own.at(lane.var), spread(team.thread * _LANES + lane.var))),
        barrier(),
        _merge(lambda slot: held.at(spread(slot)), *halves, first - pair, own),
        barrier(),
    )
    key, origin = own.at(lane.var)
    rank = offset + lane.var
    is_kept = tirx.And(rank < sort.count, start + rank < sort.along.extent)
    storing = when(is_kept, store(index(0), start + rank, [key, start + index(origin)]))
    return tirx.stmt_seq(
        *own.allocations,
        *held.allocations,
        unrolled([lane], own.set(largest, lane.var)),
        when(tirx.And(team.has_row, start + offset < sort.along.extent), run.statements(taking)),
        _in_registers(own),
        looped([rounds], merging),
        when(team.has_row, unrolled([lane], storing)),
    )


def _in_registers(own: States) -> Stmt:
    """Odd-even transposition, which is stable since it swaps only neighbours."""
    rounds, pair = Axis.new("round", _LANES), Axis.new("pair", _LANES - 1)
    low, high = own.at(pair.var), own.at(pair.var + 1)
    names = [ir.Var("low", each.ty) for each in low]
    swap = [*map(tirx.Bind, names, low), own.set(high, pair.var), own.set(names, pair.var + 1)]
    is_due = tirx.EQ(tirx.truncmod(rounds.var + pair.var, 2), index(0))
    return unrolled([rounds, pair], when(is_due, when(high[0] < low[0], *swap)))


def _level(sort: Sort, copies: States, level: Expr, store: Callable[..., Stmt]) -> Stmt:
    """The launch that merges each pair of stretches, which have been merged `level` times."""
    width, length, lane = index(_TILE) << level, sort.along.extent, Axis.new("lane", _LANES)
    pair = Axis.new("pair", (length + 2 * width - 1) >> (level + _TILE.bit_length()))
    run = Axis.new("run", rounded_up(tirx.min(2 * width, sort.count), _LANES))
    own = States([local_buffer("own", dtype_of(each), _LANES) for each in copies.buffers])
    start, row, *lengths = (ir.Var(name, INDEX) for name in ("start", "row", "left", "right"))
    halves = [_Stretch(row + start + i * width, each) for i, each in enumerate(lengths)]
    rank, total = run.var * _LANES, tirx.min(lengths[0] + lengths[1], sort.count)
    storing = when(
        rank + lane.var < total, store(level + 1, start + rank + lane.var, own.at(lane.var))
    )
    body = when(
        rank < total,
        *own.allocations,
        _merge(copies.at, halves[0], halves[1], rank, own),
        unrolled([lane], storing),
    )
    kept = tirx.min(width, sort.count)
    values = {
        x: tirx.max(tirx.min(kept, length - start - i * width), 0) for i, x in enumerate(lengths)
    }
    places = {start: pair.var * 2 * width, row: _place(sort, level, index(0))}
    return for_each_point([*sort.axes, pair, run], with_names(places, with_names(values, body)))


def _merge(
    entry: Callable[[Expr], State], left: _Stretch, right: _Stretch, rank: Expr, own: States
) -> Stmt:
    """Fills `own` with the entries of two stretches from a `rank` on. Ties go to the left.

    `left` isn't empty. Past the end of both, what it gives means nothing.
    """
    dtype, lane = dtype_of(rank), Axis.new("lane", _LANES)
    bounds = States([local_buffer(name, dtype, 1) for name in ("low", "high")])
    (low, high), middle, zero = bounds.at(), ir.Var("middle", dtype), tirx.const(0, dtype)
    is_later = entry(left.start + middle)[0] <= entry(right.start + rank - 1 - middle)[0]
    bisecting = tirx.stmt_seq(
        tirx.Bind(middle, (low + high) >> tirx.const(1, dtype)),
        bounds.set([tirx.Select(is_later, middle + 1, low), tirx.Select(is_later, high, middle)]),
    )
    # From here on, `low` entries have been taken from the left.
    taken = rank + lane.var.astype(dtype) - low
    has_left, has_right = low < left.length, taken < right.length
    places = [
        tirx.Select(has_left, left.start + low, left.start),
        tirx.Select(has_right, right.start + taken, left.start),
    ]
    is_left = ir.Var("is_left", "bool")
    heads = [entry(place)[0] for place in places]
    taking = tirx.stmt_seq(
        tirx.Bind(is_left, tirx.Or(tirx.Not(has_right), tirx.And(has_left, heads[0] <= heads[1]))),
        own.set([tirx.Select(is_left, *heads), entry(tirx.Select(is_left, *places))[1]], lane.var),
        bounds.set([low + is_left.astype(dtype), high]),
    )
    return tirx.stmt_seq(
        *bounds.allocations,
        bounds.set([tirx.max(rank - right.length, zero), tirx.min(rank, left.length)]),
        tirx.While(low < high, bisecting),
        unrolled([lane], taking),
    )
