"""Reducing over some axes of a tensor, for the operators that are built from reductions."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tvm import te, tirx

from dlhub._compiler.ops.scalars import Scalar, accumulator_dtype, cast, dtype_of, extreme
from dlhub._compiler.ops.shapes import (
    Element,
    Index,
    Tensor,
    axis_of,
    compute,
    count,
    flattened,
    size,
    static,
)

AxisList: TypeAlias = Sequence[int] | int | None
"""As NumPy's `axis`: some axes, one, or None for all."""

product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="product")
largest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b), lambda dtype: extreme(str(dtype), highest=False), name="largest"
)
smallest = te.comm_reducer(
    lambda a, b: tirx.Min(a, b), lambda dtype: extreme(str(dtype), highest=True), name="smallest"
)


class Axes:
    """Some axes of a tensor to reduce over.

    A reduction is given as an `Element`, which takes an index with or without those axes. So it
    can be broadcast back, as in `x(*i) - peak(*i)`.
    """

    def __init__(self, x: Tensor, axes: AxisList) -> None:
        listed = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
        self._shape = list(x.shape)
        self._axes = sorted({axis_of(x, axis) for axis in listed})
        self.count = count([self._shape[axis] for axis in self._axes])

    def shape(self, keepdims: bool) -> list[Scalar]:
        """The shape of a reduction's result."""
        ones = [size(1) if axis in self._axes else n for axis, n in enumerate(self._shape)]
        return ones if keepdims else self._kept(ones)

    def _kept(self, index: Index) -> list[Scalar]:
        """An index or a shape without the reduced axes, whether or not it has them."""
        if len(index) < len(self._shape):
            return list(index)
        return [i for axis, i in enumerate(index) if axis not in self._axes]

    def first(self, index: Index) -> list[Scalar]:
        """The index of the first of the elements that are reduced together."""
        kept = iter(self._kept(index))
        return [size(0) if axis in self._axes else next(kept) for axis in range(len(self._shape))]

    def position(self, index: Index) -> Scalar:
        """The row-major position of an element within the reduced axes, as `argmax` counts."""
        return flattened(*([each[axis] for axis in self._axes] for each in (index, self._shape)))

    def each(self, element: Element, name: str) -> Element:
        """A value that is computed once for all the elements that are reduced together."""
        tensor = compute(self._kept(self._shape), element, name)
        return lambda *index: tensor(*self._kept(index))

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
