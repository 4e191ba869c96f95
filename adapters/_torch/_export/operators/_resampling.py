"""The modes of `interpolate`."""

from collections.abc import Sequence
from typing import Any

from dlhub._compiler.ops import resampling
from dlhub._compiler.ops.scalars import is_float
from dlhub._compiler.ops.shapes import Shape, Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates


def _overloads(*names: str) -> list[Any]:
    return [getattr(getattr(aten, name), each) for name in names for each in ("default", "vec")]


def _targets(op: Operation, factors: Sequence[Any]) -> tuple[Shape, resampling.Factors]:
    """The new lengths and their factors, which come as one list or as an argument for each axis."""
    return op.shape[2:], factors[0] if op.node.target._overloadname == "vec" else factors


def _require_floats(op: Operation) -> None:
    if not is_float(op.dtype):
        op.refuse(f"for {op.dtype}, which torch blends in fixed point", "Cast it to float32 first")


@translates(*_overloads(*(f"upsample_nearest{rank}d" for rank in (1, 2, 3))))
def nearest(op: Operation, x: Tensor, _shape: Any, *factors: Any) -> Tensor:
    # torch's kernel for small images disregards a factor that keeps or doubles a length.
    is_small = op.shape[2] + op.shape[3] <= 128 if x.ndim == 4 else None
    return resampling.resize_nearest(op, x, *_targets(op, factors), snap=is_small)


@translates(*_overloads(*(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3))))
def nearest_exact(op: Operation, x: Tensor, _shape: Any, *factors: Any) -> Tensor:
    return resampling.resize_nearest(op, x, *_targets(op, factors), centered=True)


@translates(*_overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"))
def linear(op: Operation, x: Tensor, _shape: Any, aligned: bool, *factors: Any) -> Tensor:
    _require_floats(op)
    return resampling.resize_linear(op, x, *_targets(op, factors), align_corners=aligned)


@translates(*_overloads("upsample_bicubic2d"))
def bicubic(op: Operation, x: Tensor, _shape: Any, aligned: bool, *factors: Any) -> Tensor:
    _require_floats(op)
    return resampling.resize_cubic(op, x, *_targets(op, factors), align_corners=aligned)


@translates(*_overloads("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"))
def antialiased(op: Operation, x: Tensor, _shape: Any, aligned: bool, *factors: Any) -> Tensor:
    _require_floats(op)
    return resampling.resize_antialiased(
        op, x, *_targets(op, factors), cubic="cubic" in op.name, align_corners=aligned
    )
