"""Sums, products, extremes and moments over some axes."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, compute, prims, translates
from dlhub.adapters._torch._export._scalars import (
    Scalar,
    accumulator_dtype,
    cast,
    dtype_of,
    widened,
)
from dlhub.adapters._torch._export._shapes import Tensor, axis_of, count, flattened, size, static

Dims = Sequence[int] | int | None
Element = Callable[..., Scalar]

product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="product")
largest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b),
    lambda dtype: scalars.extreme(str(dtype), highest=False),
    name="largest",
)
smallest = te.comm_reducer(
    lambda a, b: tirx.Min(a, b),
    lambda dtype: scalars.extreme(str(dtype), highest=True),
    name="smallest",
)


class Axes:
    """Some axes of a tensor to reduce over. As in torch, listing none means all."""

    def __init__(self, x: Tensor, dims: Dims) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
        self._shape = list(x.shape)
        self._axes = sorted({axis_of(x, dim) for dim in listed}) if x.ndim else []
        self.count = count([self._shape[axis] for axis in self._axes])

    def kept(self, index: Sequence[Scalar]) -> list[Scalar]:
        """An index or a shape without the reduced axes, whether or not it has them."""
        if len(index) < len(self._shape):
            return list(index)
        return [i for axis, i in enumerate(index) if axis not in self._axes]

    def first(self, index: Sequence[Scalar]) -> list[Scalar]:
        """The index of the first of the elements that are reduced together."""
        kept = iter(self.kept(index))
        return [size(0) if axis in self._axes else next(kept) for axis in range(len(self._shape))]

    def position(self, index: Sequence[Scalar]) -> Scalar:
        """Where an element comes among those that are reduced with it."""
        return flattened(*([each[axis] for axis in self._axes] for each in (index, self._shape)))

    def each(self, element: Element, name: str) -> Element:
        """A value that is computed once for all the elements that are reduced together."""
        tensor = compute(self.kept(self._shape), element, name)
        return lambda *index: tensor(*self.kept(index))

    def reduce(self, reducer: Any, element: Element) -> Element:
        """The reduction of `element(*index)`, as a function of the index."""

        def reduction(*kept: Scalar) -> Scalar:
            loops = {a: te.reduce_axis((size(0), self._shape[a]), "k") for a in self._axes}
            others = iter(kept)
            index = [loops[a].var if a in loops else next(others) for a in range(len(self._shape))]
            if not loops:
                return element(*index)
            reduced = reducer(element(*index), axis=list(loops.values()))
            # TVM would never write the result of a reduction over nothing.
            return reduced.combiner.identity_element[0] if static(self.count) == 0 else reduced

        return self.each(reduction, "reduced")

    def total(self, element: Element) -> Element:
        """The sum, in an accumulator's dtype."""

        def term(*i: Scalar) -> Scalar:
            value = element(*i)
            return cast(value, accumulator_dtype(dtype_of(value)))

        return self.reduce(te.sum, term)

    def moments(self, x: Element, correction: Scalar = 0) -> tuple[Element, Element]:
        """The mean and the variance, in float64. The mean is subtracted before squaring."""
        terms = cast(self.count, "float64")
        total = self.total(x)
        mean = self.each(lambda *i: total(*i) / terms, "mean")

        def square(*i: Scalar) -> Scalar:
            deviation = cast(x(*i), "float64") - mean(*i)
            return deviation * deviation

        squares = self.total(square)
        freedom = tirx.Max(terms - cast(correction, "float64"), cast(0, "float64"))
        return mean, lambda *i: squares(*i) / freedom


@translates(aten.sum.dim_IntList, prims.sum.default)
def sum_(op: Operation, x: Tensor, dims: Dims, _keepdim: Any) -> Tensor:
    return op.compute(Axes(x, dims).total(lambda *i: cast(x(*i), op.dtype)))


@translates(aten.mean.default, aten.mean.dim)
def mean(op: Operation, x: Tensor, dims: Dims = None, _keepdim: bool = False) -> Tensor:
    axes = Axes(x, dims)
    total = axes.total(lambda *i: cast(x(*i), scalars.working_dtype(op.dtype)))
    return op.compute(lambda *i: total(*i) / cast(axes.count, "float64"))


@translates(aten.prod.default, aten.prod.dim_int)
def prod(op: Operation, x: Tensor, dims: Dims = None, _keepdim: bool = False) -> Tensor:
    return op.compute(Axes(x, dims).reduce(product, lambda *i: widened(cast(x(*i), op.dtype))))


@translates(aten.var.correction, aten.var_mean.correction)
def var_mean(op: Operation, x: Tensor, dims: Dims, correction: Scalar, _keepdim: bool) -> Any:
    average, variance = Axes(x, dims).moments(x, 1 if correction is None else correction)
    if len(op.examples) == 1:
        return op.compute(variance)
    return op.compute(variance), op.compute(average, 1)


@translates(aten.any.default, aten.any.dim, aten.any.dims)
def any_(op: Operation, x: Tensor, dims: Dims = None, _keepdim: bool = False) -> Tensor:
    if dims is not None and not isinstance(dims, int) and not dims:  # here, none means none
        return op.compute(lambda *i: cast(x(*i), "bool"))
    found = Axes(x, dims).reduce(largest, lambda *i: widened(cast(x(*i), "bool")))
    return op.compute(lambda *i: found(*i) > 0)


@translates(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
def extreme(op: Operation, x: Tensor, dims: Dims = None, _keepdim: bool = False) -> Tensor:
    return op.compute(_extreme_and_place(op, x, dims)[0])


@translates(aten.argmax.default, aten.argmin.default)
def place_of_extreme(op: Operation, x: Tensor, dim: Dims, _keepdim: bool) -> Tensor:
    return op.compute(_extreme_and_place(op, x, dim)[1])


@translates(aten.max.dim, aten.min.dim)
def extreme_with_place(op: Operation, x: Tensor, dim: int, _keepdim: bool) -> list[Tensor]:
    value, place = _extreme_and_place(op, x, dim)
    return [op.compute(value), op.compute(place, 1)]


def _extreme_and_place(op: Operation, x: Tensor, dims: Dims) -> tuple[Element, Element]:
    """The largest or the smallest element, which is NaN if any is, and the first place of it."""
    axes = Axes(x, dims)
    op.require(axes.count > 0, "at least one element")
    best = axes.reduce(largest if "max" in op.name else smallest, lambda *i: widened(x(*i)))

    def candidate(*i: Scalar) -> Scalar:
        value = widened(x(*i))
        is_best = tirx.any(tirx.EQ(value, best(*i)), scalars.is_nan(value))
        return tirx.Select(is_best, axes.position(i), axes.count)

    return best, axes.reduce(smallest, candidate)
