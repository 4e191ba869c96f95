"""Matrix products and convolutions. Half precision is summed in float32 and rounded once."""

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of, working_dtype
from dlhub.adapters._torch._export._shapes import (
    Index,
    Tensor,
    broadcast,
    inside,
    same,
    size,
    static,
)

_CONVOLUTIONS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


def _product(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    dtype = working_dtype(op.dtype)
    if static(a.shape[-1]) == 0:
        return op.stored(compute(op.shape, lambda *_: cast(0, dtype), "zeros"))
    return op.relax(relax.op.matmul, a, b, out_dtype=dtype)


def _with_bias(op: Operation, product: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        product = op.relax(relax.op.add, product, op.cast(bias, dtype_of(product)))
    return op.cast(product, op.dtype)


@translates(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    return op.cast(_product(op, a, b), op.dtype)


@translates(aten.linear.default)
def linear(op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _with_bias(op, _product(op, x, op.relax(relax.op.permute_dims, weight)), bias)


@translates(aten.addmm.default, aten._sparse_addmm.default, aten.baddbmm.default)
def addmm(op: Operation, x: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    product, dtype = _product(op, a, b), working_dtype(op.dtype)
    if all(isinstance(factor, int | float) and factor == 1 for factor in (alpha, beta)):
        return _with_bias(op, product, x)

    def element(*i: Scalar) -> Scalar:
        scaled = product(*i) * cast(alpha, dtype)
        if isinstance(beta, int | float) and beta == 0:  # then torch ignores a NaN in `x`
            return scaled
        return scaled + cast(broadcast(x, i), dtype) * cast(beta, dtype)

    return op.compute(element)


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
    stride, padding, dilation = (per_axis(each, rank) for each in (stride, padding, dilation))
    for length in op.shape[2:]:
        op.require(length > 0, "an input at least as large as its kernel")
    data = op.builder.data(weight)
    if transposed and (data is None or not data.isfinite().all()):
        result = op.stored(_transposed(op, x, weight, groups, stride, padding, dilation))
    else:
        if transposed:
            x = _spread(op, x, weight, stride, padding, dilation)
            weight, stride, padding = _mirrored(weight, groups), [1] * rank, [0] * rank
        result = op.relax(
            _CONVOLUTIONS[rank],
            x,
            weight,
            strides=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            out_dtype=working_dtype(op.dtype),
        )
    if bias is not None:
        data, shape = op.builder.data(bias), [static(bias.shape[0]), *[1] * rank]
        bias = op.reshape(bias, shape) if data is None else op.builder.weight(data.reshape(shape))
    return _with_bias(op, result, bias)


def per_axis(values: Sequence[Any], rank: int) -> list[Any]:
    """torch lets one number stand for every axis."""
    return list(values) * rank if len(values) == 1 else list(values)


def _transposed(
    op: Operation, x: Tensor, weight: Tensor, groups: int, *geometry: Sequence[int]
) -> Tensor:
    """Term by term, as the zeros of `_spread` would make NaN of a weight that is infinite."""
    (stride, padding, dilation), dtype = geometry, working_dtype(op.dtype)
    inputs, outputs, *window = weight.shape
    c, *taps = (te.reduce_axis((size(0), n), "k") for n in (inputs // groups, *window))

    def element(n: Scalar, o: Scalar, *place: Scalar) -> Scalar:
        steps = zip(place, padding, taps, dilation, strict=True)
        source, is_input = _unspread(x, [i + p - k * d for i, p, k, d in steps], stride)
        channel = o // outputs * (inputs // groups) + c
        factors = x(n, channel, *source), weight(channel, o % outputs, *taps)
        term = cast(factors[0], dtype) * cast(factors[1], dtype)
        return te.sum(tirx.if_then_else(is_input, term, tirx.const(0, dtype)), [c, *taps])

    return compute(op.shape, element, op.name)


def _unspread(x: Tensor, place: Index, stride: Sequence[int]) -> tuple[list[Scalar], Scalar]:
    """The place in `x` that lands at `place` when it is spread, and whether any does."""
    source = [i // s for i, s in zip(place, stride, strict=True)]
    on_grid = [same(i % s, 0) for i, s in zip(place, stride, strict=True)]
    return source, tirx.all(inside(source, list(x.shape)[2:]), *on_grid)


def _spread(op: Operation, x: Tensor, weight: Tensor, *geometry: Sequence[int]) -> Tensor:
    """The input, with the zeros between and around it that make a transposed convolution plain."""
    stride, padding, dilation = geometry
    reach = [(k - 1) * d for k, d in zip(list(weight.shape)[2:], dilation, strict=True)]

    def element(n: Scalar, c: Scalar, *place: Scalar) -> Scalar:
        shifted = [i - r + p for i, r, p in zip(place, reach, padding, strict=True)]
        source, is_input = _unspread(x, shifted, stride)
        return tirx.if_then_else(is_input, x(n, c, *source), cast(0, op.dtype))

    lengths = [n + r for n, r in zip(op.shape[2:], reach, strict=True)]
    return compute([x.shape[0], x.shape[1], *lengths], element, "spread")


def _mirrored(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weight, reversed, with each group's channels swapped."""
    all_inputs, outputs, *window = weight.shape
    inputs = all_inputs // groups

    def element(o: Scalar, c: Scalar, *place: Scalar) -> Scalar:
        mirror = (k - 1 - i for k, i in zip(window, place, strict=True))
        return weight(o // outputs * inputs + c, o % outputs, *mirror)

    return compute([outputs * groups, inputs, *window], element, "mirrored")
