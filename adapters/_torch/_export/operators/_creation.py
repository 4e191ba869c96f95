"""Tensors made from numbers, and copies in another dtype."""

import math
from typing import Any

from tvm import tirx

from dlhub.adapters._torch._export._operation import Operation, aten, prims, translates
from dlhub.adapters._torch._export._scalars import (
    Scalar,
    accumulator_dtype,
    bits,
    cast,
    dtype_of,
    like,
)
from dlhub.adapters._torch._export._shapes import Shape, Tensor, broadcast, same, size


@translates(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def full(op: Operation, _like: Shape | Tensor, value: Scalar) -> Tensor:
    return op.compute(lambda *_: value)


@translates(aten.scalar_tensor.default)
def scalar_tensor(op: Operation, value: Scalar) -> Tensor:
    return op.compute(lambda: value)


@translates(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(op: Operation, _shape: Shape, _layout: Any = None) -> Tensor:
    return op.compute(lambda *_: 0)


@translates(aten.arange.start_step)
def arange(op: Operation, start: Scalar, _end: Scalar, step: Scalar) -> Tensor:
    dtype = accumulator_dtype(op.dtype)
    return op.compute(lambda i: cast(start, dtype) + cast(i, dtype) * cast(step, dtype))


@translates(
    aten.hamming_window.default,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
)
def hamming_window(
    op: Operation, length: Scalar, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Tensor:
    def element(i: Scalar) -> Scalar:
        turns = cast(i, "float64") / cast(
            tirx.max(size(length) - int(not periodic), size(1)), "float64"
        )
        wave = tirx.cos(turns * like(turns, math.tau)) * like(turns, -beta) + like(turns, alpha)
        return tirx.Select(same(length, 1), like(turns, 1), wave)

    return op.compute(element)


@translates(prims.iota.default)
def iota(
    op: Operation, _length: Scalar, start: Scalar, step: Scalar, _requires_grad: bool
) -> Tensor:
    return arange(op, start, None, step)


@translates(
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
    prims.convert_element_type.default,
)
def converted(op: Operation, x: Tensor) -> Tensor:
    return op.cast(x, op.dtype)


@translates(aten._to_sparse.default)
def to_sparse(op: Operation, x: Tensor, _block_size: Any, _dense_axes: Any) -> Tensor:
    """A sparse tensor is held dense."""
    return x


@translates(aten.copy.default)
def copy(op: Operation, _old: Tensor, source: Tensor) -> Tensor:
    return op.compute(lambda *i: broadcast(source, i))


@translates(aten.view.dtype)
def reinterpreted(op: Operation, x: Tensor) -> Tensor:
    if dtype_of(x) == op.dtype:
        return x
    if bits(dtype_of(x)) != bits(op.dtype) or "bool" in (dtype_of(x), op.dtype):
        op.refuse(f"from {dtype_of(x)} to {op.dtype}", "View it as a number of the same width")
    return op.compute(lambda *i: tirx.reinterpret(op.dtype, x(*i)))
