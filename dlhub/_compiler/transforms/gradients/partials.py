"""The derivative of an expression with respect to each element that it reads."""

import functools
import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from tvm import ir, tirx

from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import working_dtype
from dlhub._compiler.tir.expressions import cast, is_constant, same, source_of
from dlhub._compiler.tir.nodes import children, dtype_of, find, is_float, operation
from dlhub._compiler.tir.scopes import Guard
from dlhub._compiler.transforms.gradients.terms import multiplied
from dlhub._kernels.derivations import NotDerivableError


def _sign(x: Expr) -> Expr:
    return tirx.Select(x > 0, like(x, 1), tirx.Select(x < 0, like(x, -1), like(x, 0)))


def _unless_zero(test: Expr, value: Expr) -> Expr:
    return tirx.Select(tirx.EQ(test, like(test, 0)), like(value, 0), value)


def _power(y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    if is_constant(b, 2):
        base = 2 * a
    elif isinstance(b, tirx.FloatImm):
        base = b * tirx.power(a, b - 1) if b.value else like(a, 0)
    else:  # 0 * inf at a = b = 0 is the derivative of a constant
        base = _unless_zero(tirx.abs(a) + tirx.abs(b), b * tirx.power(a, b - 1))
    return base, _unless_zero(y, y * tirx.log(a))


# Each takes the result and the operands, and gives the derivative by each operand.
_RULES: dict[type | str, Callable[..., tuple[Expr | int, ...]]] = {
    tirx.Add: lambda y, a, b: (1, 1),
    tirx.Sub: lambda y, a, b: (1, -1),
    tirx.Mul: lambda y, a, b: (b, a),
    tirx.Div: lambda y, a, b: (like(y, 1) / b, -y / b),
    tirx.Mod: lambda y, a, b: (1, -tirx.trunc(a / b)),
    tirx.FloorMod: lambda y, a, b: (1, -tirx.floor(a / b)),
    "fmod": lambda y, a, b: (1, -tirx.trunc(a / b)),
    "fma": lambda y, a, b, c: (b, a, 1),
    "pow": _power,
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * like(x, math.log(2)),),
    "exp10": lambda y, x: (y * like(x, math.log(10)),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (like(x, 1 / math.log(2)) / x,),
    "log10": lambda y, x: (like(x, 1 / math.log(10)) / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (like(x, 0.5) / y,),
    "rsqrt": lambda y, x: (like(x, -0.5) * y * y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "erf": lambda y, x: (like(x, 2 / math.sqrt(math.pi)) * tirx.exp(-x * x),),
    "sin": lambda y, x: (tirx.cos(x),),
    "cos": lambda y, x: (-tirx.sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (tirx.rsqrt(1 - x * x),),
    "acos": lambda y, x: (-tirx.rsqrt(1 - x * x),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda y, x: (tirx.cosh(x),),
    "cosh": lambda y, x: (tirx.sinh(x),),
    "tanh": lambda y, x: (1 - y * y,),
    "asinh": lambda y, x: (tirx.rsqrt(x * x + 1),),
    "acosh": lambda y, x: (tirx.rsqrt(x * x - 1),),
    "atanh": lambda y, x: (1 / (1 - x * x),),
    "hypot": lambda y, a, b: (_unless_zero(y, a / y), _unless_zero(y, b / y)),
    "fabs": lambda y, x: (_sign(x),),
    "copysign": lambda y, a, b: (_sign(a) * _sign(y), 0),
    "ldexp": lambda y, a, b: (tirx.ldexp(like(a, 1), b), 0),
    "nextafter": lambda y, a, b: (1, 0),
}
_STEPS = frozenset({"floor", "ceil", "trunc", "round", "nearbyint", tirx.FloorDiv})


class Partial(NamedTuple):
    """The derivative by one load or scalar variable, which counts only where the guards hold."""

    leaf: Expr
    guards: tuple[Guard, ...]
    value: Expr

    @property
    def source(self) -> Expr:
        return source_of(self.leaf)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return tuple(children(self.leaf))


def partials(root: Expr, active: Container[Expr]) -> list[Partial]:
    """By the `active` buffers and variables. A branch that isn't taken is never multiplied in."""

    @functools.cache
    def visit(node: Expr) -> list[Partial]:
        if not is_float(node):
            return []
        dtype, kind = working_dtype(dtype_of(node)), operation(node) or type(node)
        if isinstance(node, ir.TensorLoad | ir.Var):
            return [Partial(node, (), tirx.const(1, dtype))] if source_of(node) in active else []
        operands = children(node)
        if kind in _STEPS or not any(found := [*map(visit, operands)]):
            return []
        if isinstance(node, tirx.Cast):
            return [each._replace(value=cast(each.value, dtype)) for each in found[0]]
        return _merged(
            Partial(each.leaf, (*guards, *each.guards), multiplied([factor, each.value], dtype))
            for (guards, factor), inner in zip(_local(node, kind, operands), found, strict=True)
            for each in inner
            if not is_constant(factor, 0)
        )

    return visit(root)


def _local(node: Expr, kind: type | str, operands: list[Expr]) -> list[tuple[list[Guard], Expr]]:
    """For each operand: where it counts, and by how much."""
    one = like(node, 1)
    if kind in (tirx.Select, "if_then_else"):
        test, protects = operands[0], kind != tirx.Select
        return [([], one), ([Guard(test, protects)], one), ([Guard(tirx.Not(test), protects)], one)]
    if kind in (tirx.Max, tirx.Min):
        share = tirx.Select(tirx.EQ(node.a, node.b), like(node, 0.5), one)
        loses = tirx.LT if kind is tirx.Max else tirx.GT  # as in torch, a NaN makes neither lose
        pairs = (operands, operands[::-1])
        return [([Guard(tirx.Not(loses(*pair)), False)], share) for pair in pairs]
    if kind not in _RULES:
        raise NotDerivableError(f"{getattr(kind, '__name__', kind)} has no known derivative")
    factors = _RULES[kind](node, *operands)
    return [([], like(node, each) if isinstance(each, int) else each) for each in factors]


def _merged(found: Iterable[Partial]) -> list[Partial]:
    merged: list[Partial] = []
    for each in found:
        for i, other in enumerate(merged):
            if same(each.leaf, other.leaf) and same(_as_list(each.guards), _as_list(other.guards)):
                merged[i] = other._replace(value=tirx.Add(other.value, each.value))
                break
        else:
            merged.append(each)
    return merged


def _as_list(guards: Iterable[Guard]) -> list[object]:
    return [(guard.condition, guard.protects) for guard in guards]


def check_no_bit_tricks(root: Expr, active: Container[Expr]) -> None:
    """What is computed on a float's bits would silently have a derivative of zero."""
    for node in find(root, ir.Call):
        if operation(node) == "reinterpret" and partials(node.args[0], active):
            raise NotDerivableError("it reinterprets the bits of a float")
