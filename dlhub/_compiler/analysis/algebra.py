"""Index arithmetic as polynomials, in which equal indices compare equal and bounds can be proved.

A remainder is written through its quotient, `x - d*(x//d)`, so that split and fused loops cancel.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Atom:
    """An integer that arithmetic doesn't see into. It is newer than the atoms that define it."""

    serial: int = field(default_factory=_serials.__next__, init=False)


class Symbol(Atom):
    """A size or a scalar parameter: one value for the whole call."""


class Unknown(Atom):
    """A value that can't be followed, and may differ from one iteration to the next."""


class Loaded(Unknown):
    """A value that depends on the contents of a buffer."""


@dataclass(frozen=True, eq=False)
class Loop(Atom):
    """A variable that takes every value from 0 up to `extent`."""

    extent: "Poly"


@dataclass(frozen=True, eq=False)
class Quotient(Atom):
    """`numerator // divisor`, for a positive divisor."""

    numerator: "Poly"
    divisor: "Poly"


Monomial: TypeAlias = tuple[Atom, ...]  # newest first
Number: TypeAlias = int | Fraction
Operand: TypeAlias = "Poly | Atom | Number"


class Poly:
    """A sum of products of atoms."""

    def __init__(self, terms: Iterable[tuple[Monomial, Number]]) -> None:
        sums: dict[Monomial, Number] = {}
        for monomial, factor in terms:
            sums[monomial] = sums.get(monomial, 0) + factor
        self.terms = {monomial: factor for monomial, factor in sums.items() if factor}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Operand) -> "Poly":
        return Poly([*self.terms.items(), *poly(other).terms.items()])

    def __mul__(self, other: Operand) -> "Poly":
        return Poly(
            (tuple(sorted(left + right, key=lambda atom: -atom.serial)), a * b)
            for left, a in self.terms.items()
            for right, b in poly(other).terms.items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Poly":
        return self * -1

    def __sub__(self, other: Operand) -> "Poly":
        return self + -poly(other)

    def __rsub__(self, other: Operand) -> "Poly":
        return -self + other

    def __rfloordiv__(self, other: Operand) -> "Poly":
        return poly(other) // self

    def __floordiv__(self, other: Operand) -> "Poly":
        divisor = poly(other)
        if not self.atoms and not divisor.atoms and divisor:
            return poly(self.constant // divisor.constant)
        whole, rest = self.divide(divisor)
        if not rest:
            return whole
        if isinstance(inner := rest.atom, Quotient):
            return whole + inner.numerator // (inner.divisor * divisor)
        for loop in rest.atoms:  # (q*c + r) // (d*c) is q // d while r stays below c
            if isinstance(loop, Loop) and rest.terms.get((loop,)) == 1:
                q, q_rest = (rest - loop).divide(loop.extent)
                d, d_rest = divisor.divide(loop.extent)
                if not q_rest and not d_rest and loop.extent != poly(1):
                    return whole + q // d
        return whole + _quotient(rest, divisor)

    def __mod__(self, other: Operand) -> "Poly":
        return self - (self // other) * other

    def divide(self, divisor: "Poly") -> tuple["Poly", "Poly"]:
        """Long division: `(whole, rest)` such that `self == whole*divisor + rest`."""
        whole, rest, left = poly(0), poly(0), self
        if not divisor:
            return whole, self
        lead, lead_factor = divisor._leading
        while left:
            monomial, factor = left._leading
            cofactor = _without(monomial, lead)
            if cofactor is None or factor % lead_factor:
                term = Poly([(monomial, factor)])
                rest, left = rest + term, left - term
            else:
                term = Poly([(cofactor, factor // lead_factor)])
                whole, left = whole + term, left - term * divisor
        return whole, rest

    @property
    def _leading(self) -> tuple[Monomial, Number]:
        return max(self.terms.items(), key=lambda term: [atom.serial for atom in term[0]])

    @property
    def constant(self) -> Number:
        return self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is just one."""
        return self.atoms[0] if self.atoms and self == poly(self.atoms[0]) else None

    @functools.cached_property
    def atoms(self) -> list[Atom]:
        """The atoms in its terms, newest first."""
        return sorted({atom for term in self.terms for atom in term}, key=lambda a: -a.serial)

    @functools.cached_property
    def mentions(self) -> frozenset[Atom]:
        """Its atoms, and those inside its quotients."""
        quotients = [atom for atom in self.atoms if isinstance(atom, Quotient)]
        return frozenset(self.atoms).union(
            *(q.numerator.mentions | q.divisor.mentions for q in quotients)
        )

    def has(self, kind: type[Atom] | tuple[type[Atom], ...]) -> bool:
        return any(isinstance(atom, kind) for atom in self.mentions)

    def replace(self, values: Mapping[Atom, "Poly"]) -> "Poly":
        if self.mentions.isdisjoint(values):
            return self

        def value(atom: Atom) -> Poly:
            if isinstance(atom, Quotient):
                return atom.numerator.replace(values) // atom.divisor.replace(values)
            return values.get(atom, poly(atom))

        products = (math.prod(map(value, m), start=poly(f)) for m, f in self.terms.items())
        return sum(products, poly(0))


def poly(value: Operand) -> Poly:
    if isinstance(value, Poly):
        return value
    return Poly([((value,), 1) if isinstance(value, Atom) else ((), value)])


# Equal quotients must be one atom to cancel. One that has been evicted only costs a proof.
_quotient: Callable[[Poly, Poly], Quotient] = functools.lru_cache(maxsize=4096)(Quotient)


def _factors(value: Poly) -> list[Atom]:
    """The sizes that a product is made of. None of them is 0 unless it is."""
    return value.atoms if len(value.terms) == 1 else []


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


class Facts:
    """Polynomials known not to be negative, and what follows from them."""

    def __init__(self, known: Iterable[Poly] = ()) -> None:
        self._known = tuple(dict.fromkeys(known))
        self._minimum: dict[Atom, int] = {}
        for fact in self._known:
            if len(fact.atoms) == 1 and (atom := fact.atoms[0]):
                slope = fact.terms.get((atom,), 0)
                if slope > 0 and fact == poly(atom) * slope + fact.constant:
                    least = -(fact.constant // slope)
                    self._minimum[atom] = max(least, self._minimum.get(atom, least))

    def given(self, more: Iterable[Poly]) -> "Facts":
        return Facts([*self._known, *more])

    def imply(self, claim: Poly) -> bool:
        """Whether `claim >= 0` is certain. It is an integer, so above -1 will do."""
        related = (fact for fact in self._known if not fact.mentions.isdisjoint(claim.mentions))
        return self._lowest(claim) > -1 or any(self._lowest(claim - f) > -1 for f in related)

    def quotient(self, numerator: Poly, divisor: Poly) -> Poly:
        """`numerator // divisor`, without the part that is certainly less than the divisor."""
        whole, rest = numerator.divide(divisor)
        positive = self.given([divisor - 1, *(poly(atom) - 1 for atom in _factors(divisor))])
        if rest.has(Loop) and positive.imply(rest) and positive.imply(divisor - rest - 1):
            return whole
        return numerator // divisor

    def _lowest(self, value: Poly) -> Number | float:
        """A lower bound, found by moving the newest atom to the end of its range."""
        if not value.atoms:
            return value.constant
        atom = value.atoms[0]
        slope = Poly((m[1:], factor) for m, factor in value.terms.items() if m[:1] == (atom,))
        rest = value - slope * atom
        rises = self._lowest(slope) >= 0
        if not rises and self._lowest(-slope) < 0:
            return -math.inf
        ends = self._floors(atom) if rises else self._ceilings(atom)
        return max((self._lowest(rest + slope * end) for end in ends), default=-math.inf)

    def _floors(self, atom: Atom) -> list[Poly]:
        floors = [poly(self._minimum[atom])] if atom in self._minimum else []
        if isinstance(atom, Loop):
            floors.append(poly(0))
        if isinstance(atom, Quotient):
            divisor, least = atom.divisor, self._lowest(atom.numerator)
            if divisor.constant > 0 and not divisor.atoms:
                floors.append((atom.numerator - divisor + 1) * Fraction(1, divisor.constant))
                if least > -math.inf:
                    floors.append(poly(math.ceil(least) // divisor.constant))
            elif least >= 0:
                floors.append(poly(0))
        return floors

    def _ceilings(self, atom: Atom) -> list[Poly]:
        if isinstance(atom, Loop):
            return [atom.extent - 1]
        if isinstance(atom, Quotient) and atom.divisor.constant > 0 and not atom.divisor.atoms:
            return [atom.numerator * Fraction(1, atom.divisor.constant)]
        return []
