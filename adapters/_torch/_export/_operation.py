"""What a rule is: a function from one call of an operator to te tensors."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from tvm import relax, te

from dlhub._base.errors import Error
from dlhub.adapters._torch._export._builder import Builder
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of
from dlhub.adapters._torch._export._shapes import Shape, Tensor, count, same, size

Rule: TypeAlias = Callable[..., Any]
"""Takes an `Operation`, and then every argument of the operator's schema in order."""
RULES: dict[Any, Rule] = {}
aten, prims = torch.ops.aten, torch.ops.prims

_Rule = TypeVar("_Rule", bound=Rule)


def translates(*overloads: Any) -> Callable[[_Rule], _Rule]:
    """Make the function the rule for these overloads."""

    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(overloads, rule))
        return rule

    return register


def compute(shape: Shape, element: Callable[..., Scalar], name: str) -> Tensor:
    """`te.compute`, for any callable and for sizes that are Python ints."""
    return te.compute([size(length) for length in shape], lambda *i: element(*i), name=name)


class Operation:
    """One call of an operator in the graph, with the types that torch gives its results."""

    def __init__(self, builder: Builder, node: Any) -> None:
        self.builder, self.node = builder, node
        self.name = str(node.target.__name__).partition(".")[0].strip("_")
        example = node.meta.get("val")
        self.examples = list(example) if isinstance(example, tuple | list) else [example]

    @property
    def dtype(self) -> str:
        """That of the first result."""
        return self.dtype_of(0)

    @functools.cached_property
    def shape(self) -> list[Scalar]:
        """That of the first result."""
        return self.shape_of(0)

    def dtype_of(self, result: int) -> str:
        return str(self.examples[result].dtype).removeprefix("torch.")

    def shape_of(self, result: int) -> list[Scalar]:
        return [self.builder.sizes(length) for length in self.examples[result].shape]

    def compute(self, element: Callable[..., Scalar], result: int = 0) -> Tensor:
        """A result, given by its element at each index, which is rounded to the result's dtype."""
        dtype = self.dtype_of(result)
        return compute(self.shape_of(result), lambda *i: cast(element(*i), dtype), self.name)

    def relax(self, operator: Callable[..., Any], *tensors: Tensor, **attributes: Any) -> Tensor:
        """The result of one of Relax's operators."""
        return self.builder.tensor(operator(*map(self.builder.value, tensors), **attributes))

    def stored(self, tensor: Tensor) -> Tensor:
        """`tensor`, computed by a kernel of its own."""
        return self.builder.stored(self.name, [tensor])[0]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype_of(tensor) == dtype:
            return tensor
        return self.stored(compute(tensor.shape, lambda *i: cast(tensor(*i), dtype), "cast"))

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        shape = [size(length) for length in shape]
        if self.has_shape(tensor, shape):
            return tensor
        self.require(same(count(tensor.shape), count(shape)), "a shape that holds every element")
        return self.relax(relax.op.reshape, tensor, shape=relax.ShapeExpr(shape))

    def has_shape(self, tensor: Tensor, shape: Sequence[Scalar]) -> bool:
        """Whether it does in every call."""
        pairs = zip(tensor.shape, shape, strict=False)
        return tensor.ndim == len(shape) and all(self.proves(same(a, b)) for a, b in pairs)

    def proves(self, condition: Scalar) -> bool:
        return self.builder.sizes.proves(condition)

    def require(self, condition: Scalar, needed: str) -> None:
        """Refuse each call whose sizes don't meet `condition`."""
        if not self.proves(condition):
            self.builder.require(
                condition,
                f"model: {self.node.target} needs {needed}, got sizes for which "
                f"{condition_text(condition)} is false. Pass other sizes, or export it for these",
            )

    def refuse(self, case: str, remedy: str) -> NoReturn:
        raise Error(f"model: {self.node.target} can't be compiled {case}. {remedy}")


def condition_text(condition: Scalar) -> str:
    """A condition on sizes, much as Python would say it."""
    return re.sub(r"T\.(?:int64|bool)\((-?\w+)\)|T\.", lambda found: found[1] or "", str(condition))
