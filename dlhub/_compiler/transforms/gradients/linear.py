"""Indices as sums of loop variables with coefficients, and what can be proved about them."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from tvm import ir, sym, tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.transforms.gradients.expressions import Loops, index, is_same, uses


@dataclass(frozen=True, eq=False)
class Coefficient:
    """A number times some sizes."""

    number: int
    factors: tuple[Expr, ...] = ()

    @property
    def expression(self) -> Expr:
        return functools.reduce(operator.mul, self.factors, index(self.number))

    @property
    def is_one(self) -> bool:
        return self.number == 1 and not self.factors

    def __mul__(self, other: "Coefficient") -> "Coefficient":
        return Coefficient(self.number * other.number, self.factors + other.factors)

    def divided(self, other: "Coefficient") -> "Coefficient | None":
        """The quotient, if it is whole."""
        factors = list(self.factors)
        for factor in other.factors:
            if (found := next((i for i, f in enumerate(factors) if is_same(f, factor)), -1)) < 0:
                return None
            del factors[found]
        whole, left = divmod(self.number, other.number)
        return None if left else Coefficient(whole, tuple(factors))

    @staticmethod
    def of(size: Expr) -> "Coefficient":
        if isinstance(size, tirx.IntImm):
            return Coefficient(size.value)
        if isinstance(size, tirx.Mul):
            return Coefficient.of(size.a) * Coefficient.of(size.b)
        return Coefficient(1, (size,))


def common_number(coefficients: Iterable[Coefficient]) -> int:
    return math.gcd(*(each.number for each in coefficients))


@dataclass(frozen=True, eq=False)
class Linear:
    """The sum of `rest`, which uses no loop, and of each loop variable times its coefficient."""

    terms: dict[Expr, Coefficient]
    rest: Expr

    def scaled(self, factor: Coefficient) -> "Linear":
        terms = {loop: each * factor for loop, each in self.terms.items() if factor.number}
        return Linear(terms, self.rest * factor.expression)

    def plus(self, other: "Linear") -> "Linear | None":
        terms = dict(self.terms)
        for loop, added in other.terms.items():
            old = terms.pop(loop, Coefficient(0, added.factors))
            if not is_same(old.factors, added.factors):
                return None
            if number := old.number + added.number:
                terms[loop] = Coefficient(number, added.factors)
        return Linear(terms, self.rest + other.rest)

    def bounds(self, loops: Loops) -> tuple[Expr, Expr]:
        """The least and the greatest value, if no size among the coefficients is negative."""
        low = high = self.rest
        for loop, coefficient in self.terms.items():
            reach = coefficient.expression * (loops[loop] - 1)
            low, high = (low, high + reach) if coefficient.number > 0 else (low + reach, high)
        return simplified(low), simplified(high)


def linear(node: Expr, loops: Loops) -> Linear | None:
    if not uses([node], loops):
        return Linear({}, node)
    if isinstance(node, ir.Var):
        return Linear({node: Coefficient(1)}, index(0))
    if not isinstance(node, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    left, right = linear(node.a, loops), linear(node.b, loops)
    if left is None or right is None:
        return None
    if isinstance(node, tirx.Mul):
        varying, fixed = (left, right) if left.terms else (right, left)
        return None if fixed.terms else varying.scaled(Coefficient.of(fixed.rest))
    return left.plus(right.scaled(Coefficient(-1)) if isinstance(node, tirx.Sub) else right)


def analyzer(loops: Loops) -> sym.Analyzer:
    """One that knows the range of each loop."""
    found = sym.Analyzer()
    for loop, extent in loops.items():
        found.bind(loop, ir.Range.from_min_extent(index(0), extent))
    return found


def simplified(size: Expr) -> Expr:
    return size if isinstance(size, ir.Var | tirx.IntImm) else sym.Analyzer().simplify(size)
