"""`interpolate`, one axis at a time, with places computed in the precision that torch uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of, is_float, like, widened
from dlhub.adapters._torch._export._shapes import Tensor, replaced, same, size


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


def _axes(op: Operation, x: Tensor, factors: Sequence[Any], aligned: bool = False) -> list[_Axis]:
    """`factors` is one list, or a number or None for each axis."""
    dtype = "float64" if op.dtype == "float64" else "float32"
    if op.node.target._overloadname == "vec":
        factors = factors[0] or [None] * (x.ndim - 2)
    axes = []
    for position, factor in enumerate(factors, 2):
        length, results = x.shape[position], op.shape[position]
        op.require(tirx.all(length > 0, results > 0), "at least one element along each axis")
        if aligned:
            steps = cast(tirx.max(results - 1, size(1)), dtype)
            scale = tirx.Select(results > 1, cast(length - 1, dtype) / steps, tirx.const(0, dtype))
        else:
            scale = (
                cast(1 / factor, dtype) if factor else cast(length, dtype) / cast(results, dtype)
            )
        axes.append(_Axis(position, length, results, scale, aligned))
    return axes


def _overloads(*names: str) -> list[Any]:
    return [getattr(getattr(aten, name), each) for name in names for each in ("default", "vec")]


@translates(*_overloads(*(f"upsample_nearest{rank}d" for rank in (1, 2, 3))))
def nearest(op: Operation, x: Tensor, _shape: Any, *factors: Any) -> Tensor:
    def place(axis: _Axis, i: Scalar) -> Scalar:
        scaled = axis.clamped(tirx.floor(axis.scale * cast(i, dtype_of(axis.scale))))
        if x.ndim != 4:
            return scaled
        # torch's kernel for small images disregards a factor that rounds to these two cases.
        is_small = op.shape[2] + op.shape[3] <= 128
        halved = tirx.Select(
            tirx.all(is_small, same(axis.results, 2 * axis.length)), i // 2, scaled
        )
        return tirx.Select(tirx.all(is_small, same(axis.results, axis.length)), i, halved)

    axes = _axes(op, x, factors)
    return op.compute(lambda n, c, *i: x(n, c, *map(place, axes, i)))


@translates(*_overloads(*(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3))))
def nearest_exact(op: Operation, x: Tensor, _shape: Any, *factors: Any) -> Tensor:
    def place(axis: _Axis, i: Scalar) -> Scalar:
        return axis.clamped(tirx.floor(axis.center(i)))

    axes = _axes(op, x, factors)
    return op.compute(lambda n, c, *i: x(n, c, *map(place, axes, i)))


def _separable(
    op: Operation, x: Tensor, axes: list[_Axis], resample: Callable[..., Tensor]
) -> Tensor:
    if not is_float(op.dtype):
        op.refuse(f"for {op.dtype}, which torch blends in fixed point", "Cast it to float32 first")
    for axis in reversed(axes):
        x = op.stored(resample(x, axis))
    return op.cast(x, op.dtype)


def _blend(x: Tensor, axis: _Axis, taps: Callable[[Scalar], list[tuple[Scalar, Scalar]]]) -> Tensor:
    """Each result as the weighted sum of a few elements."""

    def element(*i: Scalar) -> Scalar:
        terms = [
            widened(x(*replaced(i, axis.position, axis.clamped(place)))) * weight
            for place, weight in taps(i[axis.position])
        ]
        return sum(terms[1:], terms[0])

    return compute(replaced(x.shape, axis.position, axis.results), element, "resampled")


@translates(*_overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"))
def linear(op: Operation, x: Tensor, _shape: Any, aligned: bool, *factors: Any) -> Tensor:
    def resample(x: Tensor, axis: _Axis) -> Tensor:
        def taps(i: Scalar) -> list[tuple[Scalar, Scalar]]:
            is_copy, dtype = same(axis.results, axis.length), dtype_of(axis.scale)
            source = tirx.Select(is_copy, cast(i, dtype), tirx.max(axis.source(i), cast(0, dtype)))
            left = axis.clamped(source)
            share = tirx.min(source - cast(left, dtype), like(source, 1))
            return [(left, 1 - share), (tirx.Select(is_copy, left, left + 1), share)]

        return _blend(x, axis, taps)

    return _separable(op, x, _axes(op, x, factors, aligned), resample)


def _cubic(distance: Scalar, a: float, is_near: Scalar) -> Scalar:
    """Keys' filter, within one element of its middle or within two."""
    d = distance
    near = (like(d, a + 2) * d - like(d, a + 3)) * d * d + 1
    far = ((like(d, a) * d - like(d, 5 * a)) * d + like(d, 8 * a)) * d - like(d, 4 * a)
    return tirx.Select(cast(is_near, "bool"), near, far)


@translates(*_overloads("upsample_bicubic2d"))
def bicubic(op: Operation, x: Tensor, _shape: Any, aligned: bool, *factors: Any) -> Tensor:
    def resample(x: Tensor, axis: _Axis) -> Tensor:
        def taps(i: Scalar) -> list[tuple[Scalar, Scalar]]:
            left = tirx.floor(axis.source(i))
            share = axis.source(i) - left
            return [
                (left + k, _cubic(tirx.abs(share - k), -0.75, k in (0, 1))) for k in range(-1, 3)
            ]

        return _blend(x, axis, taps)

    return _separable(op, x, _axes(op, x, factors, aligned), resample)


@translates(*_overloads("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"))
def antialiased(op: Operation, x: Tensor, _shape: Any, aligned: bool, *factors: Any) -> Tensor:
    """The filter is stretched to cover every element, and its weights are scaled to sum to 1."""
    radius = 2 if "cubic" in op.name else 1

    def resample(x: Tensor, axis: _Axis) -> Tensor:
        dtype, half = dtype_of(axis.scale), like(axis.scale, 0.5)
        stretch = tirx.max(axis.scale, like(half, 1))
        support = stretch * radius
        taps = op.builder.sizes.simplified(cast(tirx.ceil(support), "int64") * 2 + 1)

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

    axes = [a for a in _axes(op, x, factors, aligned) if not op.proves(same(a.length, a.results))]
    return _separable(op, x, axes, resample)
