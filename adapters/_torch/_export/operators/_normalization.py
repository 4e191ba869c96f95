"""Softmax and the normalizations."""

from typing import Any

import torch

from dlhub._compiler.ops import elementwise, normalization
from dlhub._compiler.ops.scalars import Scalar, working_dtype
from dlhub._compiler.ops.shapes import Shape, Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export.operators._arguments import reduced_axes


@translates(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax(op: Operation, x: Tensor, dim: int, _half_to_float: bool = False) -> Tensor:
    x, axes = elementwise.astype(op, x, op.dtype), reduced_axes(x, dim)
    if op.name == "log_softmax":
        return normalization.log_softmax(op, x, axes)
    return normalization.softmax(op, x, axes, zero_if_masked=op.name == "safe_softmax")


@translates(aten.native_layer_norm.default)
def layer_norm(
    op: Operation, x: Tensor, shape: Shape, weight: Any, bias: Any, eps: float
) -> list[Tensor]:
    axes, dtype = range(-len(shape), 0), op.dtype_of(1)
    return normalization.layer_norm(op, x, axes, weight, bias, eps=eps, statistics_dtype=dtype)


@translates(aten.native_group_norm.default)
def group_norm(
    op: Operation,
    x: Tensor,
    weight: Any,
    bias: Any,
    _batch: Scalar,
    _channels: Scalar,
    _area: Scalar,
    groups: int,
    eps: float,
) -> list[Tensor]:
    dtype = op.dtype_of(1)
    return normalization.group_norm(op, x, groups, weight, bias, eps=eps, statistics_dtype=dtype)


@translates(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    op: Operation,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    variance: Tensor,
    _momentum: float,
    eps: float,
) -> list[Tensor]:
    """Statistics that are weights are folded now, into one scale and one shift."""
    statistics = (weight, bias, mean, variance)
    if any(each is not None and op.builder.data(each) is None for each in statistics):
        return [normalization.batch_norm(op, x, mean, variance, weight, bias, eps=eps)]
    w, b, m, v = (
        neutral if each is None else op.builder.data(each).double()
        for each, neutral in zip(statistics, (1, 0, 0, 1), strict=True)
    )
    gain: Any = w / (v + eps) ** 0.5
    dtype = getattr(torch, working_dtype(op.dtype))
    scale, shift = (
        op.builder.constant(each.to(dtype).reshape(-1, *[1] * (x.ndim - 2)))
        for each in (gain, b - m * gain)
    )
    return [normalization.scale_and_shift(op, x, scale, shift)]
