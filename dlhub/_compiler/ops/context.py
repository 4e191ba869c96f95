"""What an operator needs of the program that it is part of."""

import abc
from collections.abc import Callable
from typing import Any, NoReturn

from dlhub._compiler.ops import scalars
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Element, Shape, Tensor, compute, same
from dlhub._compiler.ops.sizes import Sizes


class Context(abc.ABC):
    """The surroundings of one call of an operator: a model's graph, or a single te kernel.

    A subclass implements `check` and `refuse`. The other methods' defaults suit a single kernel.
    `name` is what the result, and any kernel that computes it, is called in the generated code.
    """

    def __init__(self, sizes: Sizes, name: str) -> None:
        self.sizes, self.name = sizes, name

    def require(self, condition: Scalar, needed: str) -> None:
        """Refuse each call whose sizes fail `condition`. `needed` completes "it needs ..."."""
        if not self.sizes.proves(condition):
            self.check(condition, needed)

    @abc.abstractmethod
    def check(self, condition: Scalar, needed: str) -> None:
        """Make the program test, in each call, a requirement that couldn't be proved."""

    @abc.abstractmethod
    def refuse(self, case: str, remedy: str) -> NoReturn:
        """Refuse the program now. `case` completes "it can't be compiled ..."."""

    def store(self, tensor: Tensor) -> Tensor:
        """`tensor` as an intermediate in its own right. A graph ends a kernel here."""
        return tensor

    def primitive(
        self, definition: Callable[..., Tensor], *tensors: Tensor, **named: Any
    ) -> Tensor:
        """The result of a function of `primitives`. A graph has an operator of its own for each."""
        return definition(*tensors, **named)

    def read(self, tensor: Tensor) -> Scalar:
        """The element of an int64 tensor of shape (1,), as a number that shapes may depend on."""
        self.refuse("with a size that depends on an array's values", "Use `where` to keep the size")

    def cast(self, value: Scalar, dtype: str) -> Scalar:
        """An element in a dtype that the caller asked for. A front end may round in its own way."""
        return scalars.cast(value, dtype)


def result(ctx: Context, shape: Shape, dtype: str, element: Element) -> Tensor:
    """An operator's result, whose value at each index is `element(*index)` rounded to `dtype`."""
    return compute(shape, lambda *i: ctx.cast(element(*i), dtype), ctx.name)


def has_shape(ctx: Context, x: Tensor, shape: Shape) -> bool:
    """Whether `x` has this shape in every call."""
    pairs = zip(x.shape, shape, strict=False)
    return x.ndim == len(shape) and all(ctx.sizes.proves(same(a, b)) for a, b in pairs)


def require_broadcast(ctx: Context, given: Shape, shape: Shape) -> None:
    """Refuse each call in which `given` doesn't broadcast to `shape`. Only a static 1 stretches."""
    for length, wanted in zip(reversed(list(given)), reversed(list(shape)), strict=False):
        if not ctx.sizes.proves(same(length, 1)):
            ctx.require(same(length, wanted), "operands of one shape")
