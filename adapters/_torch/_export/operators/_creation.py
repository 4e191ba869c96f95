"""Tensors made from numbers, and copies in another dtype."""

from typing import Any

from dlhub._compiler.ops import creation, elementwise
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Shape, Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, prims, translates


@translates(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.copy.default)
def full(op: Operation, _like: Shape | Tensor, value: Scalar | Tensor) -> Tensor:
    return creation.full(op, op.shape, value, dtype=op.dtype)


@translates(aten.scalar_tensor.default)
def scalar_tensor(op: Operation, value: Scalar) -> Tensor:
    return full(op, (), value)


@translates(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(op: Operation, shape: Shape, _layout: Any = None) -> Tensor:
    return full(op, shape, 0)


@translates(aten.arange.start_step)
def arange(op: Operation, start: Scalar, _end: Scalar, step: Scalar) -> Tensor:
    return creation.arange(op, op.shape[0], start, step, dtype=op.dtype)


@translates(prims.iota.default)
def iota(
    op: Operation, _length: Scalar, start: Scalar, step: Scalar, _requires_grad: bool
) -> Tensor:
    return arange(op, start, None, step)


@translates(
    aten.hamming_window.default,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
)
def hamming_window(
    op: Operation, length: Scalar, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Tensor:
    return creation.cosine_window(op, length, alpha, beta, periodic=periodic, dtype=op.dtype)


@translates(
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
    prims.convert_element_type.default,
)
def converted(op: Operation, x: Tensor) -> Tensor:
    return elementwise.astype(op, x, op.dtype)


@translates(aten._to_sparse.default)
def to_sparse(op: Operation, x: Tensor, _block_size: Any, _dense_axes: Any) -> Tensor:
    """A sparse tensor is held dense."""
    return x


@translates(aten.view.dtype)
def reinterpreted(op: Operation, x: Tensor) -> Tensor:
    return elementwise.bitcast(op, x, op.dtype)
