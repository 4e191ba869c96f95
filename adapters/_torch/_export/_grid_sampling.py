"""`grid_sample` as gathers.

torch's decomposition reads the first pixel for any place outside the image and multiplies it by 0,
so a NaN there spreads.
"""

import itertools
import math

import torch
from torch import Tensor

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC = -0.75


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    points, pixels = grid.to(dtype).flatten(1, -2)[:, None], x.to(dtype).flatten(2)
    lengths = x.shape[2:]
    taps = [
        _taps(points[..., -1 - axis], length, mode, padding, align_corners)
        for axis, length in enumerate(lengths)
    ]
    total = pixels.new_zeros(())
    for corner in itertools.product(*taps):
        index, is_inside = (
            grid.new_zeros((), dtype=torch.int64),
            grid.new_ones((), dtype=torch.bool),
        )
        for (place, _), length in zip(corner, lengths, strict=True):
            is_inside = is_inside & (place >= 0) & (place < length)
            index = index * length + torch.where(is_inside, place, 0).long()
        values = pixels.gather(2, index.expand(-1, x.shape[1], -1))
        total = total + torch.where(is_inside, values, 0) * math.prod(w for _, w in corner)
    return total.reshape(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype)


def _taps(
    point: Tensor, length: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The places that are blended along one axis, each with its weight."""
    place = (point + 1) * ((length - 1 if align_corners else length) / 2)
    place = place if align_corners else place - 0.5
    if mode != _BICUBIC:
        place = _padded(place, length, padding, align_corners)
    if mode == _NEAREST:
        return [(place.round(), torch.ones_like(place))]
    first = place.floor()
    t = place - first
    if mode == _BILINEAR:
        return [(first, 1 - t), (first + 1, t)]
    weights = _far(t + 1), _near(t), _near(1 - t), _far(2 - t)
    return [
        (_padded(first + step, length, padding, align_corners), weight)
        for step, weight in enumerate(weights, -1)
    ]


def _padded(place: Tensor, length: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION:
        start, period = (0, 2 * (length - 1)) if align_corners else (-0.5, 2 * length)
        phase = (place - start).abs() % period
        place = torch.minimum(phase, period - phase) + start
    return torch.where(place > 0, place, 0).clamp(max=length - 1)  # NaN becomes 0


def _near(t: Tensor) -> Tensor:
    return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1


def _far(t: Tensor) -> Tensor:
    return _CUBIC * (((t - 5) * t + 8) * t - 4)
