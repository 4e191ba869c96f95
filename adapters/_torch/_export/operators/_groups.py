"""Counts, bags of embeddings, and the grouped product of a mixture of experts."""

import math
from typing import Any

import torch

from dlhub._compiler.ops import data_dependent, groups, views
from dlhub._compiler.ops.scalars import Scalar, dtype_of, is_float, working_dtype
from dlhub._compiler.ops.shapes import Tensor, count
from dlhub.adapters._torch._export._operation import Operation, aten, translates

_BAG_MODES: list[Any] = ["add", "mean", "maximum"]


@translates(aten.bincount.default)
def bincount(op: Operation, x: Tensor, weights: Tensor | None, minlength: Scalar) -> Tensor:
    length = data_dependent.item(op, groups.bins_needed(op, x, minlength))
    return groups.bincount(op, x, weights, length, dtype=op.dtype)


@translates(aten.histc.default)
def histc(op: Operation, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if is_float(dtype := dtype_of(x)) and working_dtype(dtype) != dtype:
        op.refuse(f"for {dtype}, in which torch rounds the bins' edges", "Cast it to float32")
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        op.refuse(f"for the range from {low} to {high}", "Pass a finite min and max, in order")
    flat = op.store(views.reshape(op, x, [count(x.shape)]))
    return groups.histogram(op, flat, bins, None if low == high else (low, high), dtype=op.dtype)


@translates(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    op: Operation,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    per_sample_weights: Tensor | None,
    _include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor]:
    if any(user.args[1] and user.users for user in op.node.users):
        op.refuse("for what it keeps for its gradient", "Call torch.nn.functional.embedding_bag")
    skipped = padding_idx if padding_idx >= 0 else None
    bags, combine = op.shape[0], _BAG_MODES[mode]
    return [
        groups.take_bags(op, weight, indices, offsets, bags, combine, per_sample_weights, skipped)
    ]


@translates(aten._grouped_mm.default)
def grouped_mm(
    op: Operation,
    x: Tensor,
    matrices: Tensor,
    ends: Tensor | None,
    bias: Tensor | None = None,
    _out_dtype: Any = None,
) -> Tensor:
    if (x.ndim, matrices.ndim) != (2, 3) or ends is None or bias is not None:
        op.refuse("for these operands", "Pass a matrix, a stack of matrices and offs, with no bias")
    return groups.grouped_matmul(op, x, matrices, ends, dtype=op.dtype)


def translate_other_libraries() -> None:
    """Add the rules for operators that exist only once their library has been imported."""
    if fallback := getattr(torch.ops.transformers, "grouped_mm_fallback", None):
        translates(fallback.default)(grouped_mm)
