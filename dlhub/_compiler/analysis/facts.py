"""Proves that a polynomial is not negative, or finds a condition on the sizes under which it is.

It removes one atom at a time, highest rank first, by what is known of that atom. To show that
`m - 1 - i` is not negative for a loop of `n` iterations, it takes away `n - 1 - i`, which isn't.
That leaves `m - n`, which has only sizes: the condition is `m >= n`.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from tvm import tirx

from dlhub._compiler.analysis.polynomials import (
    Atom,
    Case,
    Choice,
    Iteration,
    Minimum,
    Poly,
    Quotient,
    Symbol,
    Unknown,
    poly,
)
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import limits
from dlhub._compiler.tir.expressions import distinct
from dlhub._compiler.tir.nodes import dtype_of

Condition: TypeAlias = bool | Expr

# A proof may branch at every atom, and its products may grow. Past these limits it gives up.
_MAX_STEPS = 200
_MAX_TERMS = 24
_MAX_FACTOR = 2**40  # a larger one could overflow the condition itself


class Facts:
    """Polynomials that are known not to be negative, and what follows from them."""

    def __init__(self, known: Iterable[Poly] = (), others: "Facts | None" = None) -> None:
        # Each fact is kept under its highest atom.
        self.about: dict[Atom, tuple[Poly, ...]] = dict(others.about) if others else {}
        for fact in (_tightened(fact) for fact in known if fact.atoms):
            old = self.about.get(fact.atoms[0], ())
            alike = [each for each in old if not (each - fact).atoms]
            tightest = min([fact, *alike], key=lambda each: each.constant)
            self.about[fact.atoms[0]] = (tightest, *(each for each in old if each not in alike))

    def given(self, more: Iterable[Poly]) -> "Facts":
        return Facts(more, self)

    def imply(self, claim: Poly) -> bool:
        """Whether `claim >= 0` is certain."""
        proof = _Proof(_MAX_STEPS)
        # No elimination comes to a fact about a higher atom, as from `n // 2 >= 1` to `n >= 1`.
        higher = (
            fact
            for atom, facts in self.about.items()
            if atom.parts and atom not in claim.mentions
            for fact in facts
            if not fact.mentions.isdisjoint(claim.atoms)
        )
        return proof.of(claim, self) is True or any(
            proof.of(claim - fact, self) is True for fact in higher
        )

    def sufficient(self, claim: Poly) -> Expr:
        """A condition on the sizes under which `claim >= 0`. It is false if none is found."""
        found = self.imply(claim) or _Proof(_MAX_STEPS, in_sizes=True).of(claim, self)
        return tirx.const(found, "bool") if isinstance(found, bool) else found

    def quotient(self, numerator: Poly, divisor: Poly) -> Poly:
        """`numerator // divisor`, without the part that is certainly less than the divisor."""
        whole, rest = numerator.divide(divisor)
        if rest.has(Iteration):
            factors = divisor.atoms if len(divisor.terms) == 1 else []  # none of them is 0
            positive = self.given([divisor - 1, *(poly(atom) - 1 for atom in factors)])
            if positive.imply(rest) and positive.imply(divisor - rest - 1):
                return whole
        return numerator // divisor


class _Proof:
    """One search. With `in_sizes` it stops at the sizes, and gives what they must satisfy."""

    def __init__(self, steps: int, *, in_sizes: bool = False) -> None:
        self._steps, self._in_sizes = steps, in_sizes

    def of(self, claim: Poly, facts: Facts) -> Condition:
        if not claim.atoms:
            return claim.constant >= 0
        claim, self._steps = _tightened(claim), self._steps - 1
        if self._steps < 0 or len(claim.terms) > _MAX_TERMS:
            return False
        if claim.varies or not self._in_sizes:
            return _either(self._ways(claim, facts))
        for answer, goal in ((True, claim), (False, -claim - 1)):
            if _Proof(_MAX_STEPS // 20).of(goal, facts) is True:
                return answer
        return max(map(abs, claim.terms.values())) <= _MAX_FACTOR and claim.expression >= 0

    def _ways(self, claim: Poly, facts: Facts) -> Iterator[Condition]:
        atom = claim.atoms[0]
        slope = claim.coefficient(atom)
        for known in (*_constraints(atom), *facts.about.get(atom, ())):
            own = known.coefficient(atom)
            is_opposed = not (own.atoms or slope.atoms) and own.constant * slope.constant < 0
            if self._steps > 0 and own and atom not in own.atoms and not is_opposed:
                yield _all(self.of(goal, facts) for goal in _without(atom, claim, known))
        if cases := _cases(atom):
            yield _all(
                _either(self._in_case(claim + slope * (value - atom), conditions, facts))
                for conditions, value in cases
            )

    def _in_case(
        self, claim: Poly, conditions: tuple[Poly, ...], facts: Facts
    ) -> Iterator[Condition]:
        yield self.of(claim, facts.given(conditions))
        yield from (self.of(-condition - 1, facts) for condition in conditions)  # it never arises


def _without(atom: Atom, claim: Poly, known: Poly) -> Iterator[Poly]:
    """Claims that together imply `claim`, from taking away as much of `known` as cancels `atom`."""
    slope, own = claim.coefficient(atom), known.coefficient(atom)
    weight, rest = slope.divide(own)
    if rest:  # both have to be scaled
        sign = 1 if own.leading[1] > 0 else -1
        weight, scale = slope * sign, own * sign
        claim = (claim + 1) * scale - 1
        yield from () if isinstance(atom, Quotient) and scale == atom.divisor else [scale - 1]
    yield weight
    yield claim - weight * known


@functools.lru_cache(maxsize=256)
def _constraints(atom: Atom) -> list[Poly]:
    """What is not negative by an atom's own definition."""
    own = poly(atom)
    if isinstance(atom, Iteration):
        return [own, atom.extent - 1 - own]
    if isinstance(atom, Minimum):
        return [part - own for part in atom.pair]
    if isinstance(atom, Quotient):
        remainder = atom.numerator - atom.divisor * own
        return [remainder, atom.divisor - 1 - remainder]
    ends = atom.limits if isinstance(atom, Unknown) else None
    if isinstance(atom, Symbol) and atom.node is not None and dtype_of(atom.node) == "int32":
        ends = limits("int32")
    return [own - ends[0], ends[1] - own] if ends else []


def _cases(atom: Atom) -> tuple[Case, ...]:
    if isinstance(atom, Minimum):
        return tuple(((), part) for part in atom.pair)
    return atom.cases if isinstance(atom, Choice) else ()


def _tightened(claim: Poly) -> Poly:
    """The same claim about integers in its lowest terms: `2*x - 1 >= 0` is `x - 1 >= 0`."""
    common = math.gcd(*(factor for monomial, factor in claim.terms.items() if monomial))
    return claim if common <= 1 else Poly((m, f // common) for m, f in claim.terms.items())


def _either(conditions: Iterable[Condition]) -> Condition:
    return _joined(conditions, decisive=True)


def _all(conditions: Iterable[Condition]) -> Condition:
    return _joined(conditions, decisive=False)


def _joined(conditions: Iterable[Condition], *, decisive: bool) -> Condition:
    """It looks no further than the first that is `decisive`."""
    undecided = []
    for condition in conditions:
        if condition is decisive:
            return decisive
        undecided += [] if isinstance(condition, bool) else [condition]
    return (tirx.any if decisive else tirx.all)(*distinct(undecided)) if undecided else not decisive
