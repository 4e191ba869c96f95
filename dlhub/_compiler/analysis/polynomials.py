"""The one linear form: index arithmetic as polynomials, in which equal indices compare equal.

`i*n + j` is a sum of products of atoms, and is linear in `i` with the coefficient `n`. A remainder
is written through its quotient, `x - d*(x//d)`, so that split and fused loops cancel.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import INDEX_TYPES
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import dtype_of, structural_key

_OPERATORS = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_serials = itertools.count()

Case: TypeAlias = tuple[tuple["Poly", ...], "Poly"]
"""Conditions, as polynomials that aren't negative, and an atom's value where they hold."""


@dataclass(frozen=True, eq=False)
class Atom:
    """An integer that sums and products don't see into."""

    serial: int = field(default_factory=_serials.__next__, init=False)

    @property
    def parts(self) -> Sequence["Poly"]:
        """What it is computed from."""
        return ()

    def with_parts(self, parts: Sequence["Poly"]) -> "Poly":
        return poly(self)

    @functools.cached_property
    def rank(self) -> tuple[int, ...]:
        """Whether it varies within a call, then an order in which it is just above its parts."""
        varies, *order = max(
            (atom.rank for part in self.parts for atom in part.atoms), default=(0,)
        )
        return varies or isinstance(self, Iteration | Unknown), *order, self.serial

    @property
    def expression(self) -> Expr:
        """Only an atom that doesn't vary has one."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """An expression that stands for itself, such as a size."""

    node: Expr = None

    @property
    def expression(self) -> Expr:
        return index(self.node)


@dataclass(frozen=True, eq=False)
class Iteration(Atom):
    """A loop's count, which takes every value from 0 up to `extent`."""

    extent: "Poly"


@dataclass(frozen=True, eq=False)
class Unknown(Atom):
    """A value that can't be followed, and may differ from one iteration to the next."""

    limits: tuple[int, int] | None = None


class Loaded(Unknown):
    """A value that depends on the contents of a buffer."""


@dataclass(frozen=True, eq=False)
class Quotient(Atom):
    """`numerator // divisor`, for a positive divisor."""

    numerator: "Poly"
    divisor: "Poly"

    @property
    def parts(self) -> Sequence["Poly"]:
        return self.numerator, self.divisor

    def with_parts(self, parts: Sequence["Poly"]) -> "Poly":
        return parts[0] // parts[1]

    @property
    def expression(self) -> Expr:
        return self.numerator.expression // tirx.max(self.divisor.expression, index(1))


@dataclass(frozen=True, eq=False)
class Minimum(Atom):
    """The lesser of two. A maximum is the negative of the negatives' minimum."""

    pair: tuple["Poly", ...]

    @property
    def parts(self) -> Sequence["Poly"]:
        return self.pair

    def with_parts(self, parts: Sequence["Poly"]) -> "Poly":
        return minimum(*parts)

    @property
    def expression(self) -> Expr:
        return tirx.min(*(part.expression for part in self.pair))


@dataclass(frozen=True, eq=False)
class Choice(Unknown):
    """The value of one of some cases. At least one holds."""

    cases: tuple[Case, ...] = ()

    @property
    def parts(self) -> Sequence["Poly"]:
        return [part for conditions, value in self.cases for part in (*conditions, value)]

    def with_parts(self, parts: Sequence["Poly"]) -> "Poly":
        new = iter(parts)
        cases = [(tuple(next(new) for _ in conditions), next(new)) for conditions, _ in self.cases]
        return poly(Choice(cases=tuple(cases)))


Monomial: TypeAlias = tuple[Atom, ...]  # highest rank first
Operand: TypeAlias = "Poly | Atom | int"
_rank = operator.attrgetter("rank")


class Poly:
    """A sum of products of atoms, each with a whole number for its factor."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, factor in terms:
            sums[monomial] = sums.get(monomial, 0) + factor
        self.terms = {monomial: factor for monomial, factor in sums.items() if factor}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly | int) and self.terms == poly(other).terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Operand) -> "Poly":
        return Poly([*self.terms.items(), *poly(other).terms.items()])

    def __mul__(self, other: Operand) -> "Poly":
        if isinstance(other, int):
            return Poly((monomial, factor * other) for monomial, factor in self.terms.items())
        return Poly(
            (tuple(sorted(left + right, key=_rank, reverse=True)), a * b)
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
            if isinstance(loop, Iteration) and rest.terms.get((loop,)) == 1:
                q, q_rest = (rest - loop).divide(loop.extent)
                d, d_rest = divisor.divide(loop.extent)
                if not q_rest and not d_rest and loop.extent != 1:
                    return whole + q // d
        return whole + _quotient(rest, divisor)

    def __mod__(self, other: Operand) -> "Poly":
        return self - (self // other) * other

    def divide(self, divisor: "Poly") -> tuple["Poly", "Poly"]:
        """Long division: `(whole, rest)` such that `self == whole*divisor + rest`."""
        whole, rest, left = poly(0), poly(0), self
        if not divisor:
            return whole, self
        lead, lead_factor = divisor.leading
        while left:
            monomial, factor = left.leading
            cofactor = _without(monomial, lead)
            if cofactor is None or factor % lead_factor:
                term = Poly([(monomial, factor)])
                rest, left = rest + term, left - term
            else:
                term = Poly([(cofactor, factor // lead_factor)])
                whole, left = whole + term, left - term * divisor
        return whole, rest

    def coefficient(self, atom: Atom) -> "Poly":
        """What `atom` is multiplied by."""
        cofactors = ((_without(monomial, (atom,)), f) for monomial, f in self.terms.items())
        return Poly((cofactor, factor) for cofactor, factor in cofactors if cofactor is not None)

    @property
    def leading(self) -> tuple[Monomial, int]:
        return max(self.terms.items(), key=lambda term: [*map(_rank, term[0])])

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is just one."""
        return self.atoms[0] if self.atoms and self == poly(self.atoms[0]) else None

    @functools.cached_property
    def atoms(self) -> list[Atom]:
        """The atoms in its terms, highest rank first."""
        return sorted({atom for term in self.terms for atom in term}, key=_rank, reverse=True)

    @functools.cached_property
    def mentions(self) -> frozenset[Atom]:
        """Its atoms, and those that they are computed from."""
        return frozenset(self.atoms).union(*(p.mentions for a in self.atoms for p in a.parts))

    @property
    def varies(self) -> bool:
        """Whether it may have several values in one call."""
        return bool(self.atoms and self.atoms[0].rank[0])

    def has(self, kind: type[Atom] | tuple[type[Atom], ...]) -> bool:
        return any(isinstance(atom, kind) for atom in self.mentions)

    def replace(self, values: Mapping[Atom, "Poly"]) -> "Poly":
        if self.mentions.isdisjoint(values):
            return self

        @functools.cache
        def value(atom: Atom) -> Poly:
            if atom in values or poly(atom).mentions.isdisjoint(values):
                return values.get(atom, poly(atom))
            return atom.with_parts([part.replace(values) for part in atom.parts])

        products = (math.prod(map(value, m), start=poly(f)) for m, f in self.terms.items())
        return sum(products, poly(0))

    @property
    def expression(self) -> Expr:
        """It as an int64. The order of a product follows names, so each process writes the same."""
        total = index(self.constant)
        for monomial, factor in self.terms.items():
            parts = sorted((a.expression for a in monomial), key=lambda x: getattr(x, "name", "~"))
            total = total + functools.reduce(operator.mul, parts) * factor if parts else total
        return total


def poly(value: Operand) -> Poly:
    if isinstance(value, Poly):
        return value
    return Poly([((value,), 1) if isinstance(value, Atom) else ((), value)])


def symbol(node: Expr) -> Symbol:
    """The one atom for all expressions that are written as `node` is."""
    key = node if isinstance(node, ir.Var) else structural_key(node)
    return _symbols.get(key) or _symbols.setdefault(key, Symbol(node))


def polynomial(node: Expr, other: Callable[[Expr], Operand] = symbol) -> Poly:
    """An integer expression as a polynomial. `other` gives each part that is no sum or product."""
    if isinstance(node, tirx.IntImm):
        return poly(int(node.value))
    if type(node) in _OPERATORS and dtype_of(node) in INDEX_TYPES:  # other integers wrap around
        a, b = polynomial(node.a, other), polynomial(node.b, other)
        return poly(_OPERATORS[type(node)](a, b))
    if isinstance(node, tirx.Cast) and (dtype_of(node), dtype_of(node.value)) == ("int64", "int32"):
        return polynomial(node.value, other)
    return poly(other(node))


def minimum(a: Poly, b: Poly) -> Poly:
    gap = a - b
    return poly(_minimum((a, b))) if gap.atoms else a if gap.constant < 0 else b


# Equal atoms must be one object to cancel. One that a cache has let go only costs a proof.
_quotient: Callable[[Poly, Poly], Quotient] = functools.lru_cache(maxsize=4096)(Quotient)
_minimum: Callable[[tuple[Poly, ...]], Minimum] = functools.lru_cache(maxsize=4096)(Minimum)
_symbols: weakref.WeakValueDictionary[object, Symbol] = weakref.WeakValueDictionary()


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)
