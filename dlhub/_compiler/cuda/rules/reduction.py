"""Reductions whose terms may be reordered: a team for each row or column, and long ones in parts.

Each member totals every so-manyth run of terms, and the team then totals its members. Where that
would leave most of the GPU idle, one launch totals parts of the rows, and another those totals.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from dlhub._compiler.cuda.forms import searches
from dlhub._compiler.cuda.rules import points
from dlhub._compiler.cuda.rules.launching import ALL_THREADS, barrier, either, rounded_up, when
from dlhub._compiler.cuda.rules.monoids import Monoid, State, States
from dlhub._compiler.cuda.rules.runs import Runs
from dlhub._compiler.cuda.rules.teams import Team, Teams
from dlhub._compiler.ir.stages import Axis, Stage, every_point, joint_extent, point_of
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import are_equal, constant, index, loads_in, substituted, uses
from dlhub._compiler.tir.nodes import dtype_of, find
from dlhub._compiler.transforms.rows import may_reorder, parts_of, row_of

_FEW_TERMS = 32  # of a column or a window: one thread takes so many
_SWEEPS_IN_ONE_LAUNCH = 8  # a member's waits for so many loads cost as much as a launch
_SWEEPS_IN_A_PART = 2
_MAX_TOTALS = 4  # in one pass
_MAX_TAPS = 9


def schedule(stage: Stage) -> Stmt:
    """Any stage with a reduction."""
    if not _takes_teams(stage):
        return points.schedule(stage)
    stage, fold = _with_all_taps(stage) or (stage, _Fold.of(stage))
    teams = _teams(stage, fold)
    is_long = tirx.all(teams.sweeps(fold.runs.count) >= _SWEEPS_IN_ONE_LAUNCH, teams.room > 1)
    return either(is_long, lambda: _in_parts(fold, teams), lambda: teams.launch(fold.run))


def _with_all_taps(stage: Stage) -> "tuple[Stage, _Fold] | None":
    """A small filter's gradient without the axes of its taps, and one fold that totals them all.

    The taps read the same elements, so one team is quicker than a team for each.
    """
    terms = [axis.var for axis in stage.reduced]
    sliding = [i for load in stage.loads for i in load.indices if uses(i, *terms)]
    taps = [a for a in stage.axes if a.is_under(_MAX_TAPS + 1) and uses(sliding, a.var)]
    places = every_point({axis: int(axis.extent) for axis in taps})
    if not 1 < len(places) <= _MAX_TAPS or not may_reorder(stage):
        return None
    rest = replace(stage, axes=tuple(axis for axis in stage.axes if axis not in taps))
    fold, *others = (
        _Fold.of(rest.substituted({a.var: index(n) for a, n in place.items()})) for place in places
    )
    for other in others:
        if (both := fold.beside(other, _MAX_TAPS)) is None:
            return None
        fold = both
    return rest, fold


def may_lead_group(stage: Stage) -> bool:
    """Whether its teams may run its neighbours too. Overlapping windows are no rows."""
    return _may_share(stage) and not any(map(stage.is_window, stage.loads))


def _may_share(stage: Stage) -> bool:
    return may_reorder(stage) or bool(stage.reduction and searches.is_search(stage.reduction))


def _takes_teams(stage: Stage) -> bool:
    """Whether its terms are better shared among threads."""
    if not may_reorder(stage):
        return _may_share(stage)
    is_short = (constant(joint_extent(stage.reduced)) or _FEW_TERMS + 1) <= _FEW_TERMS
    return not is_short or (may_lead_group(stage) and row_of(stage) is not None)


def teams_for(stage: Stage) -> Teams:
    """A team for each of its results."""
    return _teams(stage, _Fold.of(stage))


def _teams(stage: Stage, fold: "_Fold") -> Teams:
    are_interleaved = bool(stage.axes) and row_of(stage) is None
    return Teams.sharing(stage.axes, fold.runs.count, are_interleaved=are_interleaved)


def has_few_long_rows(stage: Stage) -> Expr:
    """Whether its own teams would take longer over a group than launches for parts do."""
    teams = teams_for(stage)
    sweeps = teams.sweeps(_Fold.of(stage).runs.count)
    return tirx.all(sweeps >= 4 * _SWEEPS_IN_ONE_LAUNCH, teams.room >= 8)


def in_turn(team: Team, stages: Sequence[Stage]) -> Stmt:
    """A team runs each of some stages of its row, when all its members have done the last."""
    steps = [
        each.run(team) if isinstance(each, _Fold) else _shared(team, stages[each])
        for each in _passes(stages)
    ]
    return tirx.stmt_seq(*[each for step in steps for each in (barrier(), step)][1:])


def one_by_one(teams: Teams, stages: Sequence[Stage], other: Callable[[int], Stmt]) -> Stmt:
    """The same for few long rows, with their reductions in parts.

    `other` gives the launches for any other stage, by its number.
    """
    passes = _passes(stages)
    return tirx.stmt_seq(
        *(_in_parts(x, teams) if isinstance(x, _Fold) else other(x) for x in passes)
    )


def _passes(stages: Sequence[Stage]) -> list["_Fold | int"]:
    """A fold for reductions that can share a pass over the row, and the other stages' numbers."""
    passes: list[_Fold | int] = []
    for number, stage in enumerate(stages):
        fold = _Fold.of(stage) if not stage.axes and _may_share(stage) else None
        last = passes[-1] if passes else None
        if fold and isinstance(last, _Fold) and (both := last.beside(fold)):
            passes[-1] = both
        else:
            passes.append(fold or number)
    return passes


def _shared(team: Team, stage: Stage) -> Stmt:
    if not stage.reduction:
        runs = points.runs_of(stage)
        return team.sharing(runs.count, lambda number: points.at_run(stage, runs, number))
    return team.sharing(joint_extent(stage.axes), lambda point: points.at(stage, point))


@dataclass(frozen=True)
class _Fold:
    """One row's reduction: a `term` at each point of `runs`, and what to do with their total."""

    runs: Runs
    monoid: Monoid
    term: State
    finish: Callable[[State], Stmt]

    @staticmethod
    def of(stage: Stage) -> "_Fold":
        assert stage.reduction
        reduction, row = stage.reduction, row_of(stage)
        if search := searches.parts_of(reduction):
            monoid, term = Monoid(search.identity, search.combine), search.term
        else:
            _, combiner, value, start = parts_of(stage)
            monoid, term = Monoid.of(combiner, start), [value]

        def finish(state: State) -> Stmt:
            total = state[0] if search else monoid.combine([reduction.initial], state)[0]
            value = substituted(stage.value, {reduction.accumulator: total})
            return tirx.BufferStore(stage.buffer, value, list(stage.indices))

        axes = sorted(reduction.axes, key=lambda axis: axis is row)
        return _Fold(Runs.widest(axes, loads_in(term)), monoid, term, finish)

    def beside(self, then: "_Fold", most: int = _MAX_TOTALS) -> "_Fold | None":
        """Both in one pass, if they run over the same points and neither's terms need a result."""
        ours, theirs, count = self.runs.axes, then.runs.axes, len(self.term)
        results = find([self.finish(self.term), then.finish(then.term)], tirx.BufferStore)
        needed = [*self.term, *then.term, *self.monoid.identity, *then.monoid.identity]
        if len(ours) != len(theirs) or uses(needed, *(store.buffer for store in results)):
            return None
        pairs = list(zip(ours, theirs, strict=True))
        if count >= most or not all(are_equal(a.extent, b.extent) for a, b in pairs):
            return None

        def combine(a: State, b: State) -> State:
            first = self.monoid.combine(a[:count], b[:count])
            return [*first, *then.monoid.combine(a[count:], b[count:])]

        def finish(state: State) -> Stmt:
            return tirx.stmt_seq(self.finish(state[:count]), then.finish(state[count:]))

        term = [*self.term, *substituted(list(then.term), {b.var: a.var for a, b in pairs})]
        monoid = Monoid([*self.monoid.identity, *then.monoid.identity], combine)
        return _Fold(Runs.widest(ours, loads_in(term)), monoid, term, finish)

    def run(self, team: Team, first: Expr | int = 0, count: Expr | None = None) -> Stmt:
        """For all its runs, or for `count` from the `first`, which is a whole number of sweeps."""
        monoid, own = self.monoid, self.monoid.buffers()
        start = [
            tirx.if_then_else(team.has_row, x, tirx.const(0, dtype_of(x))) if loads_in(x) else x
            for x in monoid.identity
        ]

        def taking(number: Expr) -> Stmt:
            run = self.runs.at(first + number)
            run.load(self.term)
            update = when(run.exists, own.set(monoid.combine(own.at(), self.term)))
            return when(first + number < self.runs.count, run.statements(update))

        return tirx.stmt_seq(
            *own.allocations,
            own.set(start),
            team.sharing(self.runs.count if count is None else count, taking),
            team.total(monoid, own),
            when(team.is_first, self.finish(own.at())),
        )


def _in_parts(fold: _Fold, teams: Teams) -> Stmt:
    sweeps = teams.sweeps(fold.runs.count)
    parts = tirx.min(teams.room, sweeps // _SWEEPS_IN_A_PART)
    each = tirx.max(rounded_up(sweeps, tirx.max(parts, 1)), 1)
    part, length = Axis.new("part", rounded_up(sweeps, each)), each << teams.log
    totals, place = totals_of_parts(fold.monoid, teams, part, fold.runs)
    first = replace(fold, finish=lambda state: totals.set(state, place))
    second = replace(fold, runs=Runs([part], 4), term=totals.at(place))
    last = Teams.sharing(teams.axes, second.runs.count, are_interleaved=teams.are_interleaved)
    return tirx.stmt_seq(
        *totals.allocations,
        teams.in_parts(part).launch(lambda team: first.run(team, part.var * length, length)),
        last.launch(second.run),
    )


def totals_of_parts(monoid: Monoid, teams: Teams, part: Axis, runs: Runs) -> tuple[States, Expr]:
    """Room for a state from each part of each row, and the place of one.

    The host works out a buffer's size with no names, so a symbolic one gets a simple bound.
    """
    most = tirx.min(joint_extent(teams.axes) * runs.count, ALL_THREADS)
    axes = teams.in_parts(part).axes
    shape = [most if (count := constant(joint_extent(axes))) is None else index(count)]
    totals = monoid.buffers(lambda dtype: tirx.decl_buffer(shape, dtype, "parts"))
    return totals, point_of(axes)
