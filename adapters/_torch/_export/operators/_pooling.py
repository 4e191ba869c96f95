"""Maxima and averages over windows of the last axes."""

from collections.abc import Sequence
from typing import Any

from dlhub._compiler.ops import pooling
from dlhub._compiler.ops.shapes import Shape, Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export.operators._arguments import per_axis


def _rank(op: Operation) -> int:
    return 3 if "3d" in op.name else 2


def _geometry(op: Operation, **named: Sequence[int]) -> dict[str, Any]:
    """The result's shape goes with it, since that is how `ceil_mode` shows."""
    return {name: per_axis(each, _rank(op)) for name, each in named.items()} | {"shape": op.shape}


@translates(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    op: Operation, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, _ceil: bool
) -> list[Tensor]:
    named = _geometry(
        op, window=kernel, stride=stride or kernel, padding=padding, dilation=dilation
    )
    return pooling.max_pool(op, x, **named)


@translates(aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    op: Operation,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    _ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    named = _geometry(op, window=kernel, stride=stride or kernel, padding=padding)
    return pooling.average_pool(op, x, **named, count_padding=count_padding, divisor=divisor)


@translates(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(op: Operation, x: Tensor, _shape: Shape) -> list[Tensor]:
    return pooling.adaptive_max_pool(op, x, op.shape[-_rank(op) :])


@translates(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(op: Operation, x: Tensor, _shape: Shape) -> Tensor:
    return pooling.adaptive_average_pool(op, x, op.shape[-_rank(op) :])
