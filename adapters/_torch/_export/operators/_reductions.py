"""Sums, products, extremes and moments, over some axes or running along one."""

from typing import Any

from dlhub._compiler.ops import reductions, scans
from dlhub._compiler.ops.axes import AxisList
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, prims, translates
from dlhub.adapters._torch._export.operators._arguments import at_least_1d, reduced_axes


@translates(aten.sum.dim_IntList)
def sum_(op: Operation, x: Tensor, dims: AxisList, keepdim: bool) -> Tensor:
    return reductions.sum_(op, x, reduced_axes(x, dims), keepdim, dtype=op.dtype)


@translates(prims.sum.default)
def primitive_sum(op: Operation, x: Tensor, dims: AxisList, _output_dtype: Any) -> Tensor:
    return sum_(op, x, dims, False)


@translates(aten.mean.default, aten.mean.dim)
def mean(op: Operation, x: Tensor, dims: AxisList = None, keepdim: bool = False) -> Tensor:
    return reductions.mean(op, x, reduced_axes(x, dims), keepdim, dtype=op.dtype)


@translates(aten.prod.default, aten.prod.dim_int)
def prod(op: Operation, x: Tensor, dims: AxisList = None, keepdim: bool = False) -> Tensor:
    return reductions.prod(op, x, reduced_axes(x, dims), keepdim, dtype=op.dtype)


@translates(aten.var.correction, aten.var_mean.correction)
def var_mean(op: Operation, x: Tensor, dims: AxisList, correction: Scalar, keepdim: bool) -> Any:
    correction = 1 if correction is None else correction
    both = reductions.var_and_mean(op, x, reduced_axes(x, dims), keepdim, correction=correction)
    return both if op.name == "var_mean" else both[0]


@translates(aten.any.default, aten.any.dim, aten.any.dims)
def any_(op: Operation, x: Tensor, dims: AxisList = None, keepdim: bool = False) -> Tensor:
    axes = dims if dims in ((), []) else reduced_axes(x, dims)  # here, none means none
    return reductions.any_(op, x, axes, keepdim, dtype=op.dtype)


@translates(aten.max.dim, aten.min.dim)
def extreme_with_place(op: Operation, x: Tensor, dims: AxisList, keepdim: bool) -> list[Tensor]:
    find = reductions.max_and_argmax if "max" in op.name else reductions.min_and_argmin
    return find(op, x, reduced_axes(x, dims), keepdim)


@translates(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
def extreme(op: Operation, x: Tensor, dims: AxisList = None, keepdim: bool = False) -> Tensor:
    return extreme_with_place(op, x, dims, keepdim)[0]


@translates(aten.argmax.default, aten.argmin.default)
def place_of_extreme(op: Operation, x: Tensor, dim: AxisList, keepdim: bool) -> Tensor:
    return extreme_with_place(op, x, dim, keepdim)[1]


@translates(aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)
def running_total(op: Operation, x: Tensor, dim: int) -> Tensor:
    return getattr(scans, op.name)(op, at_least_1d(op, x), dim, dtype=op.dtype)


@translates(aten.cummax.default, aten.cummin.default)
def running_extreme(op: Operation, x: Tensor, dim: int) -> list[Tensor]:
    return (scans.cummax if op.name == "cummax" else scans.cummin)(op, at_least_1d(op, x), dim)
