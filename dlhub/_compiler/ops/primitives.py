"""The few operators that a model's graph keeps whole, each defined here for a single te kernel.

A graph's passes look for these by name: to drop a reshape, to pack a product's weight, or to give
a sort its own kernel on each device. So an operator calls them through `Context.primitive`.
"""

from collections.abc import Sequence

from tvm import te, tirx, topi

from dlhub._compiler.ops.loops import recurrence
from dlhub._compiler.ops.scalars import Scalar, cast
from dlhub._compiler.ops.shapes import Shape, Tensor, broadcast_shape, compute, inside, size, static


def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    return topi.reshape(x, shape)


def transpose(x: Tensor, *, axes: Sequence[int] | None) -> Tensor:
    return topi.transpose(x, axes)


def add(a: Tensor, b: Tensor) -> Tensor:
    return topi.add(a, b)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    return topi.multiply(a, b)


def cumsum(x: Tensor, *, axis: int) -> Tensor:
    return recurrence(x, axis, x, lambda total, *i: total + x(*i), "cumsum")


def cumprod(x: Tensor, *, axis: int) -> Tensor:
    return recurrence(x, axis, x, lambda total, *i: total * x(*i), "cumprod")


def argsort(keys: Tensor, *, axis: int) -> Tensor:
    """Stable and ascending, for integer keys. This definition calls TVM's runtime on the CPU."""
    return topi.argsort(keys, axis=axis, dtype="int64")


def matmul_shape(a: Tensor, b: Tensor) -> list[Scalar]:
    """The broadcast batch, then the rows of `a` and the columns of `b`. A vector has neither."""
    first, second = list(a.shape), list(b.shape)
    return [*broadcast_shape([first[:-2], second[:-2]]), *first[-2:-1], *second[1:][-1:]]


def matmul(a: Tensor, b: Tensor, *, dtype: str) -> Tensor:
    """`np.matmul`, with its factors cast to `dtype`."""
    k, rank = te.reduce_axis((size(0), a.shape[-1]), "k"), max(a.ndim, b.ndim, 2) - 2

    def factor(x: Tensor, *index: Scalar) -> Scalar:
        pairs = zip(index[-x.ndim :], x.shape, strict=True)
        return cast(x(*(size(0) if static(length) == 1 else i for i, length in pairs)), dtype)

    def element(*i: Scalar) -> Scalar:
        row, column = i[rank:][: a.ndim > 1], i[rank + (a.ndim > 1) :]
        return te.sum(factor(a, *i[:rank], *row, k.var) * factor(b, *i[:rank], k.var, *column), k)

    return compute(matmul_shape(a, b), element, "matmul")


def convolution_shape(x: Tensor, weight: Tensor, *geometry: Sequence[int]) -> list[Scalar]:
    """`geometry` is the stride, the padding and the dilation."""
    axes = zip(list(x.shape)[2:], list(weight.shape)[2:], *geometry, strict=True)
    lengths = [(n + 2 * pad - (k - 1) * step - 1) // hop + 1 for n, k, hop, pad, step in axes]
    return [x.shape[0], weight.shape[0], *lengths]


def convolution(
    x: Tensor,
    weight: Tensor,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    dtype: str,
) -> Tensor:
    """As `products.convolution` describes it, with its factors cast to `dtype`."""
    outputs, inputs, *window = weight.shape
    c, *taps = (te.reduce_axis((size(0), n), "k") for n in (inputs, *window))

    def element(n: Scalar, o: Scalar, *place: Scalar) -> Scalar:
        steps = zip(place, stride, padding, taps, dilation, strict=True)
        source = [i * hop - pad + k * step for i, hop, pad, k, step in steps]
        value = cast(x(n, o // (outputs // groups) * inputs + c, *source), dtype)
        padded = tirx.if_then_else(inside(source, list(x.shape)[2:]), value, cast(0, dtype))
        return te.sum(padded * cast(weight(o, c, *taps), dtype), [c, *taps])

    return compute(convolution_shape(x, weight, stride, padding, dilation), element, "convolution")
