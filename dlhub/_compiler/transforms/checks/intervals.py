"""The ends of an integer's range over its loops, as int64 expressions of a call's sizes."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode
from dlhub._compiler.tir.nodes import buffers_in, dtype_of, operation
from dlhub._compiler.transforms.checks.context import Context, Guard, Let, Loop
from dlhub._compiler.transforms.checks.integers import int64, is_integer, limits

# Larger scalars could overflow the ends themselves.
_LARGEST_SCALAR = 2**31
_NEGATIONS = {tirx.LT: tirx.GE, tirx.LE: tirx.GT, tirx.GT: tirx.LE, tirx.GE: tirx.LT}


class Interval(NamedTuple):
    """Both ends are included. None is no end."""

    low: Expr | None = None
    high: Expr | None = None


class Intervals:
    """The intervals at one place. They hold in each call that meets the `assumptions`."""

    def __init__(
        self, context: Context, sizes: set[ir.Var], scalars: set[ir.Var], written: set[Buffer]
    ) -> None:
        self._context, self._sizes, self._scalars = context, sizes, scalars
        self.assumptions: list[Expr] = []
        self._orders = [
            order
            for frame in context.frames
            if isinstance(frame, Guard)
            for order in _orders(frame.condition, True)
            if all(b not in written or context.definition(b) for b in buffers_in(order[:2]))
        ]

    def __call__(self, node: Expr) -> Interval:
        low, high = self._unguarded(node)
        if low is not None and tvm_ffi.structural_equal(low, high):
            return Interval(low, high)
        orders = self._orders
        for order in orders:
            lesser, greater, gap = order
            self._orders = [other for other in orders if other is not order]
            if tvm_ffi.structural_equal(lesser, node):
                high = _tighter(tirx.min, high, _both(operator.sub, self(greater).high, gap))
            elif tvm_ffi.structural_equal(greater, node):
                low = _tighter(tirx.max, low, _both(operator.add, self(lesser).low, gap))
        self._orders = orders
        return Interval(low, high)

    def _unguarded(self, node: IrNode) -> Interval:
        if isinstance(node, tirx.IntImm):
            return Interval(int64(node), int64(node))
        if not is_integer(node):
            return Interval()
        if isinstance(node, ir.Var | ir.TensorLoad):
            return self._variable(node)
        if isinstance(node, tirx.Select):
            return self._either(node.condition, node.true_value, node.false_value)
        if operation(node) == "if_then_else":
            return self._either(*node.args)
        if isinstance(node, tirx.Cast) and is_integer(node.value):
            return self._cast(node)
        if dtype_of(node) not in ("int32", "int64"):  # the others are meant to wrap around
            return _of_type(node)
        if isinstance(node, tirx.Add | tirx.Sub | tirx.Mul | tirx.Min | tirx.Max):
            return self._arithmetic(node, self(node.a), self(node.b))
        if isinstance(node, tirx.FloorDiv | tirx.FloorMod | tirx.Div | tirx.Mod):
            return self._division(node, self(node.b))
        if isinstance(node, tirx.RShift) and _is_natural(node.b) and node.b.value < 63:
            return Interval(
                *(_both(operator.floordiv, end, 2**node.b.value) for end in self(node.a))
            )
        if isinstance(node, tirx.BitwiseAnd) and _is_natural(node.b):
            return Interval(int64(0), int64(node.b))
        return _of_type(node)

    def _variable(self, node: IrNode) -> Interval:
        match self._context.definition(node):
            case Let(value=value):
                return self(value)
            case Loop(start=start, extent=extent):
                first = self(start)
                end = _both(operator.add, first.high, self(extent).high)
                return Interval(first.low, _both(operator.sub, end, 1))
        if node in self._scalars:
            self.assumptions += [int64(node) > -_LARGEST_SCALAR, int64(node) < _LARGEST_SCALAR]
        elif node not in self._sizes:
            return _of_type(node)
        return Interval(int64(node), int64(node))

    def _either(self, condition: Expr, if_true: Expr, if_false: Expr) -> Interval:
        orders, sides = self._orders, []
        for truth, value in ((True, if_true), (False, if_false)):
            self._orders = [*orders, *_orders(condition, truth)]
            sides.append(self(value))
        self._orders, (a, b) = orders, sides
        return Interval(_both(tirx.min, a.low, b.low), _both(tirx.max, a.high, b.high))

    def _cast(self, node: IrNode) -> Interval:
        inner, (lowest, highest) = self(node.value), limits(dtype_of(node))
        least, most = limits(dtype_of(node.value))
        if lowest <= least and most <= highest:
            return inner
        if inner.low is None or inner.high is None or dtype_of(node) != "int32":
            return _of_type(node)
        self.assumptions += [inner.low >= lowest, inner.high <= highest]
        return inner

    def _arithmetic(self, node: IrNode, a: Interval, b: Interval) -> Interval:
        match node:
            case tirx.Add():
                return Interval(*(_both(operator.add, x, y) for x, y in zip(a, b, strict=True)))
            case tirx.Sub():
                pairs = zip(a, reversed(b), strict=True)
                return Interval(*(_both(operator.sub, x, y) for x, y in pairs))
            case tirx.Min():
                return Interval(_both(tirx.min, a.low, b.low), _tighter(tirx.min, a.high, b.high))
            case tirx.Max():
                return Interval(_tighter(tirx.max, a.low, b.low), _both(tirx.max, a.high, b.high))
        for constant, other in ((node.b, a), (node.a, b)):
            if isinstance(constant, tirx.IntImm):
                ends = [_both(operator.mul, end, int64(constant)) for end in other]
                return Interval(*(ends if constant.value >= 0 else reversed(ends)))
        if a.low is None or b.low is None:
            return Interval()
        self.assumptions += [a.low >= 0, b.low >= 0]
        return Interval(a.low * b.low, _both(operator.mul, a.high, b.high))

    def _division(self, node: IrNode, b: Interval) -> Interval:
        """A divisor of 0 is another claim's to refuse."""
        if b.low is None or b.high is None:
            return Interval()
        self.assumptions.append(b.low >= 0)
        least, most = tirx.max(b.low, int64(1)), tirx.max(b.high, int64(1))
        if isinstance(node, tirx.FloorMod):
            return Interval(int64(0), b.high - 1)
        a = self(node.a)
        if isinstance(node, tirx.FloorDiv) and tvm_ffi.structural_equal(least, most):
            return Interval(*(_both(operator.floordiv, end, least) for end in a))
        if a.low is None:
            return Interval()
        self.assumptions.append(a.low >= 0)
        if isinstance(node, tirx.Mod):
            return Interval(int64(0), b.high - 1)
        return Interval(a.low // most, _both(operator.floordiv, a.high, least))


def _orders(condition: IrNode, truth: bool) -> Iterator[tuple[Expr, Expr, int]]:
    """Each `(a, b, gap)` for which `a + gap <= b` where the condition has that truth."""
    kind = type(condition)
    if operation(condition) == "likely":
        yield from _orders(condition.args[0], truth)
    elif kind is tirx.Not:
        yield from _orders(condition.a, not truth)
    elif kind is (tirx.And if truth else tirx.Or):
        yield from _orders(condition.a, truth)
        yield from _orders(condition.b, truth)
    elif kind is (tirx.EQ if truth else tirx.NE) and is_integer(condition.a):
        yield from ((condition.a, condition.b, 0), (condition.b, condition.a, 0))
    elif kind in _NEGATIONS and is_integer(condition.a):
        kind, a, b = kind if truth else _NEGATIONS[kind], condition.a, condition.b
        gap = int(kind in (tirx.LT, tirx.GT))
        yield from _rearranged(*((a, b) if kind in (tirx.LT, tirx.LE) else (b, a)), gap)


def _rearranged(lesser: IrNode, greater: IrNode, gap: int) -> Iterator[tuple[Expr, Expr, int]]:
    """An order, and what it says of the first term of a difference."""
    yield lesser, greater, gap
    if dtype_of(lesser) not in ("int32", "int64"):
        return
    if isinstance(lesser, tirx.Sub):
        yield from _rearranged(lesser.a, tirx.Add(greater, lesser.b), gap)
    elif isinstance(greater, tirx.Sub):
        yield from _rearranged(tirx.Add(lesser, greater.b), greater.a, gap)


def _is_natural(node: IrNode) -> bool:
    return isinstance(node, tirx.IntImm) and node.value >= 0


def _of_type(node: Expr) -> Interval:
    lowest, highest = limits(dtype_of(node))
    return Interval() if highest >= 2**32 else Interval(int64(lowest), int64(highest))


def _both(function: Callable[[Expr, Expr], Expr], a: Expr | None, b: Expr | None) -> Expr | None:
    return None if a is None or b is None else function(a, b)


def _tighter(function: Callable[[Expr, Expr], Expr], a: Expr | None, b: Expr | None) -> Expr | None:
    return b if a is None else a if b is None else function(a, b)
