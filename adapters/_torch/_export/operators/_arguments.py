"""torch's ways of giving axes, as the operator set takes them."""

from collections.abc import Sequence
from typing import Any

from dlhub._compiler.ops.axes import AxisList
from dlhub._compiler.ops.shapes import Tensor
from dlhub._compiler.ops.views import reshape
from dlhub.adapters._torch._export._operation import Operation


def at_least_1d(op: Operation, x: Tensor) -> Tensor:
    """torch gives a 0-d tensor one axis. Each result is reshaped to torch's shape afterwards."""
    return x if x.ndim else reshape(op, x, [1])


def reduced_axes(x: Tensor, dims: AxisList) -> AxisList:
    """To torch, listing no axes means all of them."""
    return dims if x.ndim and (isinstance(dims, int) or dims) else None


def per_axis(values: Sequence[Any], rank: int) -> list[Any]:
    """torch lets one number stand for every axis."""
    return list(values) * rank if len(values) == 1 else list(values)
