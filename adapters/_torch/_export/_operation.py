"""What a rule is: a function that maps one call of torch's operator onto the operator set."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from dlhub._compiler.models.builder import Builder
from dlhub._compiler.models.context import GraphContext
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Tensor
from dlhub.adapters._torch._export._promotion import dtype_name, torch_cast
from dlhub.adapters._torch._export._sizes import ProgramSizes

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


class ProgramBuilder(Builder):
    """The graph of an exported program."""

    sizes: ProgramSizes

    def constant(self, tensor: Any) -> Tensor:
        """One of torch's tensors as a weight."""
        data = tensor.detach().to_dense()
        memory = (data.device, data.data_ptr(), data.dtype, data.shape, data.stride())
        return self.weight(data, dtype_name(data.dtype), memory)


class Operation(GraphContext):
    """One call of an operator in the graph, with the types that torch gives its results.

    It is the context that a rule passes to the operator set.
    """

    builder: ProgramBuilder
    sizes: ProgramSizes

    def __init__(self, builder: ProgramBuilder, node: Any) -> None:
        name = str(node.target.__name__).partition(".")[0].strip("_")
        super().__init__(builder, name, str(node.target))
        self.node = node
        example = node.meta.get("val")
        self.examples = list(example) if isinstance(example, tuple | list) else [example]

    @property
    def dtype(self) -> str:
        """The dtype of the first result."""
        return self.dtype_of(0)

    @functools.cached_property
    def shape(self) -> list[Scalar]:
        """The shape of the first result."""
        return self.shape_of(0)

    def dtype_of(self, result: int) -> str:
        return dtype_name(self.examples[result].dtype)

    def shape_of(self, result: int) -> list[Scalar]:
        return [self.sizes(length) for length in self.examples[result].shape]

    def cast(self, value: Scalar, dtype: str) -> Scalar:
        return torch_cast(value, dtype)
