"""A chain's tiles on a CPU: shared among the threads, or in turn with threads for each stage.

Where each point of some axes has operands of its own, as each head of attention has, the tiles are
small enough for a core's cache, and a task takes some of those of one point. Otherwise they are
large, and all threads work on one at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.arithmetic.names import named
from dlhub._compiler.arithmetic.sealing import opaque
from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.rules.registers import MAX_ROWS, PANEL
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, buffer_over, joint_extent
from dlhub._compiler.ir.writing import at_one_point, local_buffer, looped
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, constant, index, loads_in, simplified, uses
from dlhub._compiler.tir.nodes import dtype_of
from dlhub._compiler.transforms.chains.finding import Chain
from dlhub._compiler.transforms.chains.masks import Mask, mask_of
from dlhub._compiler.transforms.chains.tiles import (
    Accumulation,
    Block,
    Pass,
    Tiles,
    row_length,
    within_budget,
    without_axes,
)

Schedule = Callable[[Sequence[Stage], set[Buffer], Processor], Stmt]
"""Gives stages their rules. Nothing else uses the buffers that it is given."""

# Tiles and parts depend on the sizes alone, so that the result doesn't depend on the threads.
SHARED_ELEMENTS, SHARED_ROWS = 4 << 20, 240  # in a tile that all threads work on
TASK_ELEMENTS, TASK_ROWS = 2 << 20, (4 * MAX_ROWS, 16 * MAX_ROWS)  # in one thread's
_MIN_TASKS = 8


def cut(chain: Chain, *, threads: bool = True) -> Tiles | None:
    if not threads or not (apart := _batch_axes(chain)):
        return within_budget(chain, SHARED_ELEMENTS, SHARED_ROWS)
    fewest, most = TASK_ROWS
    room = tirx.min(index(TASK_ELEMENTS) // tirx.max(row_length(chain), 1), most)
    room = tirx.min(room, joint_extent(chain.rows) // _MIN_TASKS + (fewest - 1))
    return Tiles(chain, simplified(tirx.max(room // fewest, 1) * fewest), apart, _pitch)


def _batch_axes(chain: Chain) -> list[Axis]:
    """The axes that no stage reduces across, and along which the columns' operands change."""
    operands = [
        load
        for stage in chain.stages
        for load in loads_in(stage.reduction.update if stage.reduction else stage.value)
        if uses(load, chain.column.var) and not uses(load, chain.rows[-1].var)
    ]
    reduced = {axis for stage in chain.stages for axis in stage.reduced}
    batch = [a for a in chain.rows[:-1] if a not in reduced and uses(operands, a.var)]
    return [] if chain.passes[1:] else batch


def _pitch(length: Expr) -> Expr:
    """An odd number of panels, or the rows of a tile would compete for the same cache sets."""
    return ((length + (PANEL - 1)) // (2 * PANEL) * 2 + 1) * PANEL


def schedule(step: Pass, cpu: Processor, rules: Schedule) -> Stmt:
    """What follows the pass's `names` and the allocation of its `scratch`."""
    mask = mask_of(step.tiles.chain)
    return _on_trial(step, mask, cpu, rules) if mask else _Loops(step, cpu, rules, None).nest()


def _on_trial(step: Pass, mask: Mask, cpu: Processor, rules: Schedule) -> Stmt:
    """Leave out what `mask` hides, and run again with all columns unless its claims hold."""
    windows = _Windows(step.tiles, mask.hides)
    is_done, attempt = local_buffer("is_done", "bool", 1), windows.attempt
    proof = mask.proof.checking(is_done[index(0)])
    trial = tirx.stmt_seq(
        _Loops(step, cpu, rules, windows).nest(),
        *windows.setting(is_done, attempt.var > 0),
        tirx.IfThenElse(
            tirx.Not(is_done[index(0)]),
            tirx.stmt_seq(*_measuring(mask, step.tiles.chain, cpu, rules), *proof),
            None,
        ),
    )
    return tirx.stmt_seq(
        *windows.finding(cpu, rules),
        tirx.AllocBuffer(is_done),
        tirx.BufferStore(is_done, tirx.const(False, "bool"), [index(0)]),
        looped([attempt], tirx.IfThenElse(tirx.Not(is_done[index(0)]), trial, None)),
    )


def _measuring(mask: Mask, chain: Chain, cpu: Processor, rules: Schedule) -> list[Stmt]:
    """What has only an element for each row isn't worth the time that a rule takes to compile."""
    nests = []
    for stage in mask.ranges:
        is_small = sum(not axis.is_under(2) for axis in stage.reduced) <= len(chain.rows)
        is_result = not stage.reads.isdisjoint(each.buffer for each in chain.stages)
        nest = at_one_point(stage) if is_small and is_result else rules([stage], set(), cpu)
        nests += [tirx.AllocBuffer(stage.buffer), nest]
    return nests


class _Windows:
    """For each tile, the columns outside which a mask hides all. A second `attempt` takes all."""

    def __init__(self, tiles: Tiles, hides: Expr) -> None:
        self._tiles, self._hides, self._column = tiles, hides, tiles.chain.column
        self.attempt = Axis.new("attempt", 2)
        self._axes = [
            *(a for a in tiles.apart if uses(hides, a.var)),
            Axis.new("tile", tiles.count),
        ]
        self._first, self._end = (buffer_over(self._axes, INDEX, n) for n in ("first", "end"))
        self._place = tuple(axis.var for axis in self._axes)

    def finding(self, cpu: Processor, rules: Schedule) -> list[Stmt]:
        column, (names, blocks) = self._column, self._tiles.blocks(self._axes[-1].var)
        rows = [axis for axis in blocks if uses(self._hides, axis.var)][::-1]
        shown = tirx.Select(self._hides, tirx.const(0, "int32"), tirx.const(1, "int32"))
        if rows:
            over = Reduction.of(rows, Combiner.OR, shown, tirx.const(0, "int32"))
            marks = replace(Stage.holding("shown", over.accumulator, [column]), reduction=over)
        else:
            marks = Stage.holding("shown", shown, [column])
        marking = rules([self._tiles.within(marks, blocks)], set(), cpu.one_thread)

        def limit(buffer: Buffer, combiner: Combiner, value: Expr, otherwise: Expr) -> Stmt:
            term = tirx.Select(marks.element != 0, value, otherwise)
            over = Reduction.of([column], combiner, term, otherwise)
            return at_one_point(Stage(buffer, self._place, over.accumulator, (), over))

        body = tirx.stmt_seq(
            *names,
            tirx.AllocBuffer(marks.buffer),
            marking,
            limit(self._first, Combiner.MIN, column.var // PANEL * PANEL, column.extent),
            limit(self._end, Combiner.MAX, (column.var // PANEL + 1) * PANEL, index(0)),
        )
        allocations = map(tirx.AllocBuffer, (self._first, self._end))
        return [*allocations, looped(self._axes, body, cpu.outer_loop)]

    def setting(self, flag: Buffer, otherwise: Expr) -> list[Stmt]:
        """Set `flag` if no tile leaves out a column, or if `otherwise` holds."""
        is_whole = tirx.And(
            self._first[self._place] <= 0, self._end[self._place] >= self._column.extent
        )
        over = Reduction.of(self._axes, Combiner.ALL, is_whole, tirx.const(True, "bool"))
        value = tirx.Or(over.accumulator, otherwise)
        return [at_one_point(Stage(flag, (index(0),), value, (), over))]

    def around(self, tile: Expr, body: Callable[[Block], Stmt]) -> Stmt:
        """`body` of the tile's window."""
        place, is_trial = (*self._place[:-1], tile), self.attempt.var == 0
        start, count, extent = ir.Var("first", INDEX), ir.Var("columns", INDEX), self._column.extent
        first = tirx.Select(is_trial, self._first[place], index(0))
        end = tirx.Select(is_trial, tirx.min(self._end[place], extent), extent)
        nest = body(Block(start, Axis.new(self._column.var.name, count)))
        return _as_index(start, first, _as_index(count, tirx.max(end - start, 0), nest))


def _as_index(variable: Expr, value: Expr, body: Stmt) -> Stmt:
    """A loop of one iteration. A name for what is loaded would be data, which gets no vectors."""
    return tirx.For(variable, value, opaque(index(1)), tirx.ForKind.SERIAL, body)


class _Loops:
    """The loops of one pass."""

    def __init__(
        self, step: Pass, cpu: Processor, rules: Schedule, windows: _Windows | None
    ) -> None:
        self._step, self._tiles, self._windows = step, step.tiles, windows
        self._cpu, self._rules = cpu, rules
        self._private = set() if step.tiles.chain.passes[1:] else set(step.tiles.buffers.values())
        self._inside = cpu
        if step.tiles.apart:
            self._inside = replace(cpu.one_thread, expects_vectors=not step.accumulations)

    def nest(self) -> Stmt:
        return self._in_tasks() if self._tiles.apart else self._step.in_turn(self._run, self._tile)

    def _in_tasks(self) -> Stmt:
        """A task takes every so many tiles, so that a mask leaves each about the same work."""
        tiles, sums = self._tiles, list(self._step.accumulations.values())
        count = tiles.count
        if sums:
            points = tirx.max(joint_extent(tiles.apart), 1)
            count = simplified(tirx.max(tirx.min((points + (_MIN_TASKS - 1)) // points, count), 1))
        names = [] if constant(count) is not None else [named("parts", count)]
        part = Axis.new("part", names[0].var if names else count)
        turns = (tiles.count - part.var + part.extent - 1) // part.extent
        turn = Axis.new("turn", turns if sums else 1)
        body = looped([turn], self._tile(part.var + turn.position * part.extent))
        # With one part, a task's totals are the whole.
        is_split = simplified(part.extent > 1)
        kept = Axis(part.var, simplified(tirx.Select(is_split, part.extent, index(0))))
        parts = [Stage.holding("parts", x.totals, (kept, *x.stage.axes)) for x in sums]
        ends = _either(
            is_split,
            lambda: [self._alone(without_axes(each, [kept])) for each in parts],
            lambda: [self._alone(each.finishing(each.totals)) for each in sums],
        )
        joins = _either(is_split, lambda: [*map(self._joining, sums, parts)], list)
        allocations = map(tirx.AllocBuffer, dict.fromkeys(tiles.buffers.values()))
        task = tirx.stmt_seq(*allocations, *self._step.starting(self._run), body, *ends)
        return tirx.stmt_seq(
            *names,
            *(tirx.AllocBuffer(each.buffer) for each in parts if joins),
            looped([*tiles.apart, part], task, self._cpu.outer_loop),
            *joins,
        )

    def _joining(self, sums: Accumulation, parts: Stage) -> Stmt:
        combiner = sums.stage.combiner
        assert combiner
        start = combiner.identity(dtype_of(parts.buffer))
        over = Reduction.of(parts.axes[:1], combiner, parts.element, start)
        stage = replace(sums.finishing(over.accumulator), reduction=over)
        shared = stage.axes[:-1]
        nest = self._rules([without_axes(stage, shared)], set(), self._cpu.one_thread)
        return looped(shared, nest, self._cpu.outer_loop)

    def _run(self, stages: Sequence[Stage]) -> Stmt:
        return self._rules(stages, self._private, self._inside)

    def _alone(self, stage: Stage) -> Stmt:
        return self._run([without_axes(stage, self._tiles.apart)])

    def _tile(self, number: Expr) -> Stmt:
        names, blocks = self._tiles.blocks(number)
        if self._windows is None:
            return tirx.stmt_seq(*names, self._step.on_tile(blocks, self._run))

        def within(window: Block) -> Stmt:
            return self._step.on_tile(blocks | {self._tiles.chain.column: window}, self._run)

        return tirx.stmt_seq(*names, self._windows.around(number, within))


def _either(
    condition: Expr, then: Callable[[], list[Stmt]], other: Callable[[], list[Stmt]]
) -> list[Stmt]:
    """The statements that a condition on the sizes chooses."""
    if (known := constant(condition)) is not None:
        return then() if known else other()
    cases = [tirx.stmt_seq(*case) if case else None for case in (then(), other())]
    return [] if cases[0] is None else [tirx.IfThenElse(condition, *cases)]
