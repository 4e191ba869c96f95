"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from dlhub._compiler.ops import products, views
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export.operators._arguments import per_axis


@translates(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(op, a, b, dtype=op.dtype)


@translates(aten.linear.default)
def linear(op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return products.matmul(op, x, views.transpose(op, weight), bias, dtype=op.dtype)


@translates(aten.addmm.default, aten._sparse_addmm.default, aten.baddbmm.default)
def addmm(op: Operation, x: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    return products.matmul(op, a, b, x, alpha=alpha, beta=beta, dtype=op.dtype)


@translates(aten.convolution.default)
def convolution(
    op: Operation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = x.ndim - 2
    options: dict[str, Any] = {
        "stride": per_axis(stride, rank),
        "padding": per_axis(padding, rank),
        "dilation": per_axis(dilation, rank),
        "groups": groups,
        "shape": op.shape,
    }
    if bias is not None and (data := op.builder.data(bias)) is not None:
        bias = op.builder.constant(data.reshape(-1, *[1] * rank))  # so that it stays a constant
    if not transposed:
        return products.convolution(op, x, weight, bias, **options)
    data = op.builder.data(weight)
    is_finite = data is not None and bool(data.isfinite().all())
    return products.transposed_convolution(
        op, x, weight, bias, **options, weight_is_finite=is_finite
    )
