"""Reductions whose terms may be reordered: rows by teams of threads, and long ones in parts.

A team is 4, 32 or 256 threads of a block, as the row is short or long. Each thread totals every
so-manyth term, and the team then halves its totals in shared memory, with a barrier after each
round. That needs nothing of a warp, so it is right for any dtype and any combiner.

The teams and the parts depend on the sizes alone, so a result is the same on every run and GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from dlhub._compiler.cuda.rules import points
from dlhub._compiler.cuda.rules.launching import (
    THREADS,
    barrier,
    coordinates,
    either,
    launch,
    rounded_up,
    shared_buffer,
)
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, joint_extent
from dlhub._compiler.ir.writing import local_buffer, looped
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import (
    constant,
    index,
    loads_in,
    substituted,
)
from dlhub._compiler.tir.nodes import dtype_of
from dlhub._compiler.transforms.rows import may_reorder, parts_of, row_of

_TEAMS = {32: 2, 2048: 5}  # the longest row for a team of 2**n threads. Longer ones get a block
_ALL_THREADS = 2**18  # about as many as a large GPU runs at once
_TERMS_PER_THREAD = 32  # fewer don't repay a second launch


def schedule(stage: Stage) -> Stmt:
    """Any stage with a reduction."""
    if not may_reorder(stage):
        return points.schedule(stage)
    rule, threads = (_along_row, THREADS) if _has_row(stage) else (points.schedule, 1)
    return either(
        _parts(stage, threads) > 1, lambda: _in_parts(stage, threads, rule), lambda: rule(stage)
    )


def has_few_long_rows(stage: Stage) -> Expr:
    """Whether a team for each of its rows would leave most of the GPU idle."""
    return _parts(stage, THREADS) > 1


def by_rows(axes: Sequence[Axis], stages: Sequence[Stage], length: Expr) -> Stmt:
    """One launch, in which a team runs all `stages` for one point of `axes`."""
    log = index(THREADS.bit_length() - 1)
    for longest, own in reversed(_TEAMS.items()):
        log = tirx.if_then_else(length <= longest, index(own), log)
    size, count = index(1) << log, joint_extent(axes)

    def body(block: Expr, thread: Expr) -> Stmt:
        row = (block * THREADS + thread) >> log
        team = _Team(thread, log, row < count)
        steps = [team.run(stage.substituted(coordinates(axes, row))) for stage in stages]
        return tirx.stmt_seq(*[each for step in steps for each in (barrier(), step)][1:])

    return launch(rounded_up(count * size, THREADS), body)


class _Team:
    """The 2**`log` threads that share a row. One with no row only keeps to the barriers."""

    def __init__(self, thread: Expr, log: Expr, has_row: Expr) -> None:
        self._thread, self._log, self._has_row = thread, log, has_row
        self._size = index(1) << log
        self._member = thread & (self._size - 1)

    def run(self, stage: Stage) -> Stmt:
        if stage.axes or not may_reorder(stage):
            return self._sharing(joint_extent(stage.axes), lambda point: points.at(stage, point))
        reduction, combiner, term, start = parts_of(stage)
        own = local_buffer("total", dtype_of(term), 1)
        totals, thread = shared_buffer("totals", dtype_of(term), THREADS), self._thread
        if loads_in(start):
            start = tirx.if_then_else(self._has_row, start, tirx.const(0, dtype_of(start)))
        count, first = joint_extent(reduction.axes), [index(0)]

        def taking(point: Expr) -> Stmt:
            value = combiner.combine(own[0], substituted(term, coordinates(reduction.axes, point)))
            return tirx.IfThenElse(point < count, tirx.BufferStore(own, value, first), None)

        rounds = Axis.new("round", self._log)
        half = self._size >> (rounds.var + 1)
        halved = tirx.BufferStore(
            totals, combiner.combine(totals[thread], totals[thread + half]), [thread]
        )
        total = combiner.combine(reduction.initial, totals[thread])
        value = substituted(stage.value, {reduction.accumulator: total})
        result = tirx.BufferStore(stage.buffer, value, list(stage.indices))
        return tirx.stmt_seq(
            *map(tirx.AllocBuffer, (own, totals)),
            tirx.BufferStore(own, start, first),
            self._sharing(count, taking),
            tirx.BufferStore(totals, own[0], [thread]),
            barrier(),
            looped(
                [rounds],
                tirx.stmt_seq(tirx.IfThenElse(self._member < half, halved, None), barrier()),
            ),
            tirx.IfThenElse(tirx.And(self._has_row, self._member.equal(0)), result, None),
        )

    def _sharing(self, count: Expr, at: Callable[[Expr], Stmt]) -> Stmt:
        """Each member takes every so-manyth of `count` points, and perhaps one past the last."""
        sweep = Axis.new("sweep", (count + self._size - 1) >> self._log)
        nest = looped([sweep], at(sweep.var * self._size + self._member))
        return tirx.IfThenElse(self._has_row, nest, None)


def _has_row(stage: Stage) -> bool:
    return row_of(stage) is not None or not stage.axes


def _along_row(stage: Stage) -> Stmt:
    return by_rows(stage.axes, [replace(stage, axes=())], joint_extent(stage.reduced))


def _parts(stage: Stage, threads: int) -> Expr:
    """How many parts to take its first reduced axis in, if each part gets so many threads."""
    terms = joint_extent(stage.reduced)
    if constant(terms) is not None and int(terms) < 2 * threads * _TERMS_PER_THREAD:
        return index(1)
    room = (_ALL_THREADS // threads) // tirx.max(joint_extent(stage.axes), 1)
    work = terms // (threads * _TERMS_PER_THREAD)
    return tirx.min(tirx.min(room, work), stage.reduced[0].extent)


def _in_parts(stage: Stage, threads: int, rule: Callable[[Stage], Stmt]) -> Stmt:
    """One launch totals each part by `rule`, and another totals the parts."""
    reduction, combiner, term, start = parts_of(stage)
    (first, *others), total = reduction.axes, reduction.accumulator
    length = tirx.max(rounded_up(first.extent, tirx.max(_parts(stage, threads), 1)), 1)
    part = Axis.new("part", rounded_up(first.extent, length))
    within = Axis.new(first.var.name, length)
    position = part.var * length + within.var
    term = tirx.if_then_else(
        position < first.extent, substituted(term, {first.var: position}), start
    )
    update = combiner.combine(total, term)
    axes, place = (part, *stage.axes), index(0)
    for axis in axes:
        place = place * axis.extent + axis.var
    buffer = tirx.decl_buffer([index(_ALL_THREADS // threads)], dtype_of(total), "parts")
    parts = Stage(buffer, (place,), total, axes)
    each = replace(parts, reduction=Reduction((within, *others), total, start, update))
    whole = replace(reduction, axes=(part,), update=combiner.combine(total, parts.element))
    return tirx.stmt_seq(
        tirx.AllocBuffer(parts.buffer),
        rule(each),
        _along_row(replace(stage, reduction=whole)),
    )
