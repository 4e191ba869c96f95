"""Size expressions: `2*n + 1` as a tree that prints, evaluates and solves."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from dlhub._base.aliases import Extent

OPERATORS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}
EXTREMES = ("min", "max")  # written as calls
PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2}


@dataclass(frozen=True)
class Arithmetic:
    """A size that is computed from two others, such as `2*n`."""

    operator: str
    left: "Size"
    right: "Size"

    def __str__(self) -> str:
        if self.operator in EXTREMES:
            return f"{self.operator}({self.left}, {self.right})"
        level = PRECEDENCE[self.operator]
        joint = f" {self.operator} " if level == 1 else self.operator
        return _operand(self.left, level) + joint + _operand(self.right, level + 1)


Size: TypeAlias = int | str | Arithmetic
"""A constant, a variable's name, or arithmetic on those."""


def _operand(size: Size, level: int) -> str:
    looser = isinstance(size, Arithmetic) and PRECEDENCE.get(size.operator, level) < level
    return f"({size})" if looser else str(size)


def variables(size: Size) -> list[str]:
    """The names in `size`, in order, each once."""
    if isinstance(size, Arithmetic):
        return list(dict.fromkeys(variables(size.left) + variables(size.right)))
    return [size] if isinstance(size, str) else []


def has_extremes(size: Size) -> bool:
    """Whether it takes a minimum or a maximum anywhere."""
    if not isinstance(size, Arithmetic):
        return False
    return size.operator in EXTREMES or has_extremes(size.left) or has_extremes(size.right)


def evaluate(size: Size, values: Mapping[str, Extent]) -> Extent:
    """The value of `size`. The values may be a tracer's symbolic integers."""
    if isinstance(size, Arithmetic):
        return OPERATORS[size.operator](evaluate(size.left, values), evaluate(size.right, values))
    return values[size] if isinstance(size, str) else size


def is_linear(size: Size, name: str) -> bool:
    """Whether `size` is `a*name + b`, so that one value of it fixes `name`."""
    if not isinstance(size, Arithmetic) or name not in variables(size):
        return True
    if size.operator in ("//", *EXTREMES):
        return False
    if size.operator == "*" and name in variables(size.left) and name in variables(size.right):
        return False
    return is_linear(size.left, name) and is_linear(size.right, name)
