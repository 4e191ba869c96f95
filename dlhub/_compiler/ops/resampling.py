"""Resizing the last axes of a tensor to `lengths`, one axis at a time.

Results lie `1 / factor` elements apart, where an axis's factor is given, and else the two lengths'
ratio apart. With `align_corners`, the first and last results lie on the first and last elements.
Coordinates are computed in float32, unless the tensor is float64. Only floats can be blended.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import te, tirx

from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.elementwise import astype
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, is_float, like, widened
from dlhub._compiler.ops.shapes import Shape, Tensor, compute, replaced, same, size

Factors: TypeAlias = Sequence[float | None] | None


def resize_nearest(
    ctx: Context,
    x: Tensor,
    lengths: Shape,
    factors: Factors = None,
    *,
    centered: bool = False,
    snap: Scalar | None = None,
) -> Tensor:
    """Each result is the element under its start, or under its middle if `centered`.

    While the condition `snap` holds, an axis whose length is kept or doubled ignores its factor.
    """
    axes, kept = _axes(ctx, x, lengths, factors, False), x.ndim - len(lengths)

    def place(axis: _Axis, i: Scalar) -> Scalar:
        scaled = axis.center(i) if centered else axis.scale * cast(i, dtype_of(axis.scale))
        nearest = axis.clamped(tirx.floor(scaled))
        if snap is None:
            return nearest
        halved = tirx.Select(tirx.all(snap, same(axis.results, 2 * axis.length)), i // 2, nearest)
        return tirx.Select(tirx.all(snap, same(axis.results, axis.length)), i, halved)

    shape = [*list(x.shape)[:kept], *lengths]
    return result(ctx, shape, dtype_of(x), lambda *i: x(*i[:kept], *map(place, axes, i[kept:])))


def resize_linear(
    ctx: Context, x: Tensor, lengths: Shape, factors: Factors = None, *, align_corners: bool = False
) -> Tensor:
    """Each result blends the two elements around it. An axis whose length is kept is copied."""

    def taps(axis: _Axis, i: Scalar) -> list[tuple[Scalar, Scalar]]:
        is_copy, dtype = same(axis.results, axis.length), dtype_of(axis.scale)
        source = tirx.Select(is_copy, cast(i, dtype), tirx.max(axis.source(i), cast(0, dtype)))
        left = axis.clamped(source)
        share = tirx.min(source - cast(left, dtype), like(source, 1))
        return [(left, 1 - share), (tirx.Select(is_copy, left, left + 1), share)]

    axes = _axes(ctx, x, lengths, factors, align_corners)
    return _separable(ctx, x, axes, lambda x, axis: _blended(x, axis, taps))


def resize_cubic(
    ctx: Context, x: Tensor, lengths: Shape, factors: Factors = None, *, align_corners: bool = False
) -> Tensor:
    """Each result blends four elements by Keys' filter with a = -0.75. The edges are repeated."""

    def taps(axis: _Axis, i: Scalar) -> list[tuple[Scalar, Scalar]]:
        left = tirx.floor(axis.source(i))
        share = axis.source(i) - left
        return [(left + k, _cubic(tirx.abs(share - k), -0.75, k in (0, 1))) for k in range(-1, 3)]

    axes = _axes(ctx, x, lengths, factors, align_corners)
    return _separable(ctx, x, axes, lambda x, axis: _blended(x, axis, taps))


def resize_antialiased(
    ctx: Context,
    x: Tensor,
    lengths: Shape,
    factors: Factors = None,
    *,
    cubic: bool = False,
    align_corners: bool = False,
) -> Tensor:
    """Blends by a triangle, or by Keys' filter with a = -0.5, as image libraries do.

    The filter is stretched to cover every element, and its weights are scaled to sum to 1.
    """
    radius = 2 if cubic else 1

    def resample(x: Tensor, axis: _Axis) -> Tensor:
        dtype, half = dtype_of(axis.scale), like(axis.scale, 0.5)
        stretch = tirx.max(axis.scale, like(half, 1))
        support = stretch * radius
        taps = ctx.sizes.simplified(cast(tirx.ceil(support), "int64") * 2 + 1)

        def summed(i: Scalar, element: Callable[[Scalar], Scalar]) -> Scalar:
            k, center = te.reduce_axis((size(0), taps), "k"), axis.center(i)
            place = tirx.max(cast(center - support + half, "int64"), size(0)) + k.var
            d = tirx.abs((cast(place, dtype) - center + half) / stretch)
            weight = tirx.Select(
                d < radius, 1 - d if radius == 1 else _cubic(d, -0.5, d < 1), like(d, 0)
            )
            is_inside = place < tirx.min(cast(center + support + half, "int64"), axis.length)
            return te.sum(tirx.if_then_else(is_inside, element(place) * weight, like(d, 0)), axis=k)

        def weighted(*i: Scalar) -> Scalar:
            return summed(i[axis.position], lambda p: widened(x(*replaced(i, axis.position, p))))

        shape = replaced(x.shape, axis.position, axis.results)
        weights = compute([axis.results], lambda i: summed(i, lambda _: like(half, 1)), "weights")
        totals = compute(shape, weighted, "totals")
        return compute(shape, lambda *i: totals(*i) / weights(i[axis.position]), "resampled")

    axes = _axes(ctx, x, lengths, factors, align_corners)
    return _separable(
        ctx, x, [a for a in axes if not ctx.sizes.proves(same(a.length, a.results))], resample
    )


@dataclass(frozen=True)
class _Axis:
    """An axis of `length` elements, resampled to `results` that lie `scale` apart."""

    position: int
    length: Scalar
    results: Scalar
    scale: Scalar
    aligned: bool  # whether the first and last results lie on the first and last elements

    def center(self, i: Scalar) -> Scalar:
        """Where result `i` lies, if element `k` covers `k` to `k + 1`."""
        return self.scale * (cast(i, dtype_of(self.scale)) + like(self.scale, 0.5))

    def source(self, i: Scalar) -> Scalar:
        """Where result `i` lies, if element `k` lies at `k`."""
        if self.aligned:
            return self.scale * cast(i, dtype_of(self.scale))
        return self.center(i) - like(self.scale, 0.5)

    def clamped(self, place: Scalar) -> Scalar:
        return tirx.max(tirx.min(cast(place, "int64"), self.length - 1), size(0))


def _axes(ctx: Context, x: Tensor, lengths: Shape, factors: Factors, aligned: bool) -> list[_Axis]:
    dtype = "float64" if dtype_of(x) == "float64" else "float32"
    pairs = zip(map(size, lengths), factors or [None] * len(lengths), strict=True)
    axes = []
    for position, (results, factor) in enumerate(pairs, x.ndim - len(lengths)):
        length = x.shape[position]
        ctx.require(tirx.all(length > 0, results > 0), "at least one element along each axis")
        if aligned:
            steps = cast(tirx.max(results - 1, size(1)), dtype)
            scale = tirx.Select(results > 1, cast(length - 1, dtype) / steps, tirx.const(0, dtype))
        else:
            scale = (
                cast(1 / factor, dtype) if factor else cast(length, dtype) / cast(results, dtype)
            )
        axes.append(_Axis(position, length, results, scale, aligned))
    return axes


def _separable(
    ctx: Context, x: Tensor, axes: list[_Axis], resample: Callable[[Tensor, _Axis], Tensor]
) -> Tensor:
    if not is_float(dtype := dtype_of(x)):
        ctx.refuse(f"for {dtype}", "Cast it to float32 first")
    for axis in reversed(axes):
        x = ctx.store(resample(x, axis))
    return astype(ctx, x, dtype)


def _blended(x: Tensor, axis: _Axis, taps: Callable[..., list[tuple[Scalar, Scalar]]]) -> Tensor:
    """Each result as the weighted sum of a few elements. `taps` gives their places and weights."""

    def element(*i: Scalar) -> Scalar:
        terms = [
            widened(x(*replaced(i, axis.position, axis.clamped(place)))) * weight
            for place, weight in taps(axis, i[axis.position])
        ]
        return sum(terms[1:], terms[0])

    return compute(replaced(x.shape, axis.position, axis.results), element, "resampled")


def _cubic(distance: Scalar, a: float, is_near: Scalar) -> Scalar:
    """Keys' filter, within one element of its middle or within two."""
    d = distance
    near = (like(d, a + 2) * d - like(d, a + 3)) * d * d + 1
    far = ((like(d, a) * d - like(d, 5 * a)) * d + like(d, 8 * a)) * d - like(d, 4 * a)
    return tirx.Select(cast(is_near, "bool"), near, far)
