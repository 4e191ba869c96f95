"""Interval arithmetic, written out as a program: what a float can be, given its operands' ranges.

Each end is computed by the very operation that it bounds, in the same type, and rounding keeps the
order. No interval holds a NaN. Where one could arise, a condition among the `claims` fails.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from dlhub._compiler.arithmetic.sealing import unsealed
from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.dtypes import limits
from dlhub._compiler.tir.expressions import distinct, index
from dlhub._compiler.tir.nodes import (
    children,
    dtype_of,
    is_choice,
    is_float,
    is_integer,
    operation,
    structural_key,
    with_children,
)

_RISING: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": math.erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_IN_NUMPY: dict[object, Callable[..., Any]] = {
    **_RISING,  # type: ignore[dict-item]  # its keys are narrower
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: operator.truediv,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.EQ: operator.eq,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
    tirx.Not: np.logical_not,
    tirx.Select: np.where,
}


class UnboundedError(Exception):
    """An expression has a part of which nothing is known."""


class Interval(NamedTuple):
    """The least and the greatest that a value can be. For a condition, false is below true."""

    low: Expr
    high: Expr


class Intervals:
    """Bounds expressions. `known` gives the interval of a part, such as a load, if it has one."""

    def __init__(self, known: Callable[[Expr], Interval | None]) -> None:
        self._known = known
        self._stored: dict[Expr, Expr] = {}  # elements, and their values
        self.claims: list[Expr] = []
        self._found: dict[object, Interval] = {}

    def of(self, node: Expr) -> Interval:
        if (key := structural_key(node := unsealed(node))) not in self._found:
            found = self._known(node) or self._derived(node)
            self._found[key] = self._named(found) if is_float(node) else found
        return self._found[key]

    def sum_of(self, term: Interval, count: Expr) -> Interval:
        """That of up to `count` terms, with room for their rounding in any order."""
        zero, times = like(term.low, 0), tirx.Cast(dtype_of(term.low), count * 2 + 1)
        ends = tirx.Min(term.low, zero), tirx.Max(term.high, zero)
        total = self._named(Interval(*(tirx.Mul(end, times) for end in ends)))
        self.claims.append(_is_finite(total))
        return total

    def checking(self, flag: Expr) -> list[Stmt]:
        """The statements that set the element `flag` to whether all claims hold."""
        buffers = dict.fromkeys(element.source for element in self._stored)
        stores = [*self._stored.items(), (flag, tirx.const(True, "bool"))]
        stores += [(flag, tirx.And(flag, claim)) for claim in distinct(self.claims)]
        return [
            *map(tirx.AllocBuffer, buffers),
            *(tirx.BufferStore(x.source, value, x.indices) for x, value in stores),
        ]

    def would_hold(self, values: Mapping[Expr, float]) -> bool:
        """Whether the claims hold if some loads have these values, and all other unknowns are 1."""
        known: dict[Expr, Any] = dict(values)

        def value(node: Expr) -> Any:
            is_narrow = is_float(node) and dtype_of(node) != "float64"
            kind = np.float32 if is_narrow else np.float64
            if isinstance(node, tirx.IntImm | tirx.FloatImm):
                return kind(node.value)
            if isinstance(node, tirx.Cast):
                return kind(value(node.value))
            function = _IN_NUMPY.get(operation(node) or type(node))
            return function(*map(value, children(node))) if function else kind(known.get(node, 1))

        with np.errstate(all="ignore"):
            for element, stored in self._stored.items():
                known[element] = value(stored)
            return all(map(value, self.claims))

    def _named(self, interval: Interval) -> Interval:
        """It as stored. TVM would write out a name's value at each use, which doubles each time."""
        is_plain = all(isinstance(x, tirx.FloatImm) and not math.isnan(x.value) for x in interval)
        if is_plain or interval.low in self._stored:
            return interval
        ends = local_buffer("ends", dtype_of(interval.low), 2)
        low, high = ends[index(0)], ends[index(1)]
        self._stored |= {low: interval.low, high: interval.high}
        self.claims.append(tirx.LE(low, high))  # which no NaN is
        return Interval(low, high)

    def _derived(self, node: Expr) -> Interval:
        if dtype_of(node) == "bool":
            return self._condition(node)
        if isinstance(node, tirx.FloatImm):
            return Interval(node, node)
        if is_choice(node):
            return self._choice(*children(node))
        if isinstance(node, tirx.Cast) and is_integer(node.value):
            ends = limits(dtype_of(node.value))
            return Interval(*(tirx.Cast(dtype_of(node), tirx.const(x, "float64")) for x in ends))
        parts = [self.of(part) for part in children(node) if is_float(part)]
        if isinstance(node, tirx.Cast | tirx.Min | tirx.Max) or operation(node) in _RISING:
            return Interval(*(with_children(node, ends) for ends in zip(*parts, strict=True)))
        if operation(node) == "fabs":
            low, high = parts[0]
            zero = like(low, 0)
            return Interval(zero, tirx.Max(tirx.Sub(zero, low), high))
        if not isinstance(node, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div):
            raise UnboundedError
        a, b = parts
        if isinstance(node, tirx.Mul):  # zero times infinity needn't be at a corner
            self.claims += [tirx.Or(_lacks_zero(x), _is_finite(y)) for x, y in ((a, b), (b, a))]
        if isinstance(node, tirx.Div):
            self.claims.append(_lacks_zero(b))
        corners = [type(node)(x, y) for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
        return Interval(*(functools.reduce(kind, corners) for kind in (tirx.Min, tirx.Max)))

    def _choice(self, condition: Expr, then: Expr, other: Expr) -> Interval:
        surely, perhaps = self.of(condition)
        if surely.same_as(perhaps) and isinstance(surely, tirx.IntImm):
            return self.of(then if surely.value else other)
        return Interval(
            *(
                tirx.Select(surely, a, tirx.Select(perhaps, hull(a, b), b))
                for hull, a, b in zip(
                    (tirx.Min, tirx.Max), self.of(then), self.of(other), strict=True
                )
            )
        )

    def _condition(self, node: Expr) -> Interval:
        if isinstance(node, tirx.Not):
            surely, perhaps = self.of(node.a)
            if isinstance(surely, tirx.IntImm) and surely.same_as(perhaps):
                return exactly(tirx.const(not surely.value, "bool"))
            return Interval(tirx.Not(perhaps), tirx.Not(surely))
        if isinstance(node, tirx.And | tirx.Or):
            return Interval(*map(type(node), self.of(node.a), self.of(node.b)))
        never = tirx.const(False, "bool")
        if operation(node) == "isnan":
            self.of(node.args[0])
            return exactly(never)
        if isinstance(node, tirx.EQ) and is_float(node.a):
            a, b = self.of(node.a), self.of(node.b)
            return Interval(never, tirx.And(tirx.LE(a.low, b.high), tirx.LE(b.low, a.high)))
        return Interval(never, tirx.const(True, "bool"))


def exactly(value: Expr) -> Interval:
    return Interval(value, value)


def _lacks_zero(interval: Interval) -> Expr:
    zero = like(interval.low, 0)
    return tirx.Or(tirx.LT(zero, interval.low), tirx.LT(interval.high, zero))


def _is_finite(interval: Interval) -> Expr:
    low, high = interval
    return tirx.And(tirx.LT(like(low, -math.inf), low), tirx.LT(high, like(high, math.inf)))
