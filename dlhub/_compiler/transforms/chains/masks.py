"""`Mask`: where a chain's elements count for nothing, and how a call can tell that they didn't.

Above the diagonal of causal attention a score is -inf, its weight is 0, and so is its term in each
sum. But that holds only if no row's largest score is -inf too, and no value is infinite or NaN.
So a device leaves those columns out on trial. It then measures the ranges of the operands and of
the results, and bounds each term that it left out. If one might have counted, it runs them all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import unsealed
from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, joint_extent
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.dtypes import working_dtype
from dlhub._compiler.tir.expressions import (
    cast,
    conjuncts,
    distinct,
    index,
    loads_in,
    may_trap,
    same,
    uses,
    wide,
)
from dlhub._compiler.tir.nodes import children, dtype_of, is_choice, is_float, operation
from dlhub._compiler.transforms.chains.finding import Chain
from dlhub._compiler.transforms.chains.intervals import (
    Interval,
    Intervals,
    UnboundedError,
    exactly,
)

HIDDEN = -1e4
"""What is added to a score to mask it is at most this."""


@dataclass(frozen=True)
class Mask:
    """Leaving out the elements where `hides` holds changed nothing if the `proof`'s claims hold.

    They need the `ranges` to be measured after the chain has run.
    """

    hides: Expr
    ranges: list[Stage]
    proof: Intervals


def mask_of(chain: Chain) -> Mask | None:
    """The first of its masks whose claims hold for ordinary data. A causal one is tried first."""
    if chain.passes[1:] or not all(_keeps_to_its_column(s, chain) for s in chain.stages):
        return None
    written = [stage.buffer for stage in chain.stages]
    own = _varying(chain) - {axis.var for axis in (*chain.rows, chain.column)}
    found = distinct(x for stage in chain.stages for x in _candidates(stage.value, chain))
    found = [x for x in found if uses(x, chain.column.var) and not uses(x, *written, *own)]
    for hides in sorted(found, key=lambda x: not uses(x, chain.rows[-1].var)):
        try:
            if not may_trap(hides) and (mask := _Proof(chain, hides).mask()):
                return mask
        except UnboundedError:
            continue
    return None


def _varying(chain: Chain) -> set[Expr]:
    """The variables of its loops, and its accumulators."""
    loops = {axis.var for stage in chain.stages for axis in (*stage.axes, *stage.reduced)}
    return loops | {stage.reduction.accumulator for stage in chain.stages if stage.reduction}


def _keeps_to_its_column(stage: Stage, chain: Chain) -> bool:
    return all(
        access.indices[chain.wide[access.source][-1]].same_as(chain.column.var)
        for access in (stage.element, *stage.loads)
        if access.source in chain.wide
    )


def _candidates(node: Expr, chain: Chain) -> Iterator[Expr]:
    """Conditions that might hide an element. Each can be evaluated wherever `node` is."""
    if is_choice(node):
        condition, *sides = children(node)
        for side, taken in zip(sides, (condition, tirx.Not(condition)), strict=True):
            if not uses(side, chain.column.var):
                yield taken
        if operation(node) == "if_then_else":
            return
    if isinstance(node, tirx.Add) and is_float(node):
        for term in children(node):
            if isinstance(term.value if isinstance(term, tirx.Cast) else term, ir.TensorLoad):
                yield tirx.LE(term, like(term, HIDDEN))
    for part in children(node):
        yield from _candidates(part, chain)


class _Proof:
    """Bounds each stage of a chain over the elements where `hides` holds."""

    def __init__(self, chain: Chain, hides: Expr) -> None:
        self._chain, self._hides = chain, hides
        self._facts = conjuncts(unsealed(hides))
        self._writers = {stage.buffer: stage for stage in chain.stages}
        self._varying = _varying(chain)
        self._intervals = Intervals(self._known)
        self._measured: dict[Buffer, Interval] = {}
        self._ranges: list[Stage] = []
        self._ordinary: dict[Expr, float] = {}

    def mask(self) -> Mask | None:
        chain, intervals = self._chain, self._intervals
        for stage in chain.stages:
            if stage.buffer not in chain.wide and chain.column in (*stage.axes, *stage.reduced):
                claim = self._changes_nothing(stage)
                intervals.claims.append(claim)
        if not intervals.would_hold(self._ordinary):
            return None
        return Mask(self._hides, self._ranges, intervals)

    def _changes_nothing(self, stage: Stage) -> Expr:
        """That the terms which are left out of a reduction don't change its result."""
        combiner, term = _combination(stage)
        low, high = self._intervals.of(term)
        limit = exactly(combiner.identity(dtype_of(term)))
        if combiner is Combiner.SUM:
            return tirx.And(tirx.EQ(low, limit.low), tirx.EQ(high, limit.high))
        if stage.reduction and stage.value.same_as(stage.reduction.accumulator):
            limit = self._intervals.of(stage.element)
        return tirx.LE(high, limit.low) if combiner is Combiner.MAX else tirx.LE(limit.high, low)

    def _known(self, node: Expr) -> Interval | None:
        if dtype_of(node) == "bool":
            for truth in (True, False):
                if all(any(same(x, fact) for fact in self._facts) for x in conjuncts(node, truth)):
                    return exactly(tirx.const(truth, "bool"))
            return None
        if not is_float(node):
            raise UnboundedError
        for fact in self._facts:
            if (
                isinstance(fact, tirx.LE)
                and same(fact.a, node)
                and not uses(fact.b, *self._varying)
            ):
                return Interval(like(node, -math.inf), fact.b)
        if isinstance(node, ir.TensorLoad):
            if node.source in self._chain.wide:
                return self._intervals.of(self._writers[node.source].value)
            if node.source not in self._measured:
                self._measured[node.source] = self._range(node)
            return self._measured[node.source]
        for stage in self._chain.stages:
            if stage.reduction and node.same_as(stage.reduction.accumulator):
                return self._total(stage, stage.reduction)
        is_fixed = not uses(node, *self._varying) and not loads_in(node)
        return exactly(node) if is_fixed else None

    def _total(self, stage: Stage, reduction: Reduction) -> Interval:
        combiner, term = _combination(stage)
        if combiner is not Combiner.SUM or not same(reduction.initial, like(term, 0)):
            raise UnboundedError
        return self._intervals.sum_of(self._intervals.of(term), joint_extent(reduction.axes))

    def _range(self, load: Expr) -> Interval:
        """That of all of a buffer. A product's operand is large, and its magnitude is enough."""
        buffer, dtype = load.source, dtype_of(load)
        axes = [Axis.new("i", wide(size)) for size in buffer.ty.shape]
        element = cast(tirx.BufferLoad(buffer, [axis.var for axis in axes]), working_dtype(dtype))
        shared = {axis.var for axis in (*self._chain.rows, self._chain.column)}
        if uses(load, *self._varying - shared):
            high = self._reduced(axes, Combiner.MAX, tirx.abs(element), 1.0)
            ends = tirx.Mul(high, like(high, -1)), high
        else:
            ends = (
                self._reduced(axes, Combiner.MIN, element, 1.0),
                self._reduced(axes, Combiner.MAX, element, 2.0),
            )
        return Interval(*(cast(end, dtype) for end in ends))

    def _reduced(
        self, axes: Sequence[Axis], combiner: Combiner, term: Expr, ordinary: float
    ) -> Expr:
        dtype = dtype_of(term)
        reduction = Reduction.of(
            axes or [Axis.new("i", 1)], combiner, term, combiner.identity(dtype)
        )
        stage = Stage(
            local_buffer("end", dtype, 1), (index(0),), reduction.accumulator, (), reduction
        )
        self._ranges.append(stage)
        self._ordinary[element := stage.element] = ordinary
        return element


def _combination(stage: Stage) -> tuple[Combiner, Expr]:
    found = stage.reduction and stage.reduction.combination
    if not found or found[0] not in (Combiner.SUM, Combiner.MAX, Combiner.MIN):
        raise UnboundedError
    return found
