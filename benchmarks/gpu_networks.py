"""Two models for the GPU's benchmark, with weights small enough for the bundle."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import dlhub


class Network(NamedTuple):
    """A module, and its input's shape in the benchmark and in the test of its values."""

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]

    def module(self) -> nn.Module:
        """Its weights are the same with any version of torch or NumPy."""
        module, random = self.make().eval().requires_grad_(False), np.random.RandomState(0)
        for weight in module.parameters():
            values = random.standard_normal(weight.shape) / weight[0].numel() ** 0.5
            weight.copy_(torch.from_numpy(values))
        return module

    def input(self, *, is_small: bool) -> torch.Tensor:
        shape = self.small_shape if is_small else self.shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def compiled(self) -> dlhub.Model:
        """The sizes in which its two shapes differ are symbolic."""
        pairs = zip(self.shape, self.small_shape, strict=True)
        sizes = [None if a == b else torch.export.Dim.DYNAMIC for a, b in pairs]
        example = (self.input(is_small=False),)
        return dlhub.model(torch.export.export(self.module(), example, dynamic_shapes=(sizes,)))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1)
        self.layers = nn.Sequential(
            *(_normed(inputs, width, 1), nn.ReLU()),
            *(_normed(width, width, 3), nn.ReLU()),
            _normed(width, 4 * width, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.layers(x) + self.shortcut(x)).relu()


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _residual_network() -> nn.Module:
    """ResNet-50's stem and first two blocks, and a classifier."""
    stem = _normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100)
    return nn.Sequential(*stem, _Bottleneck(64, 64), _Bottleneck(256, 64), *head)


def _encoder_layer() -> nn.Module:
    """Of MiniLM's sizes."""
    return nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)


NETWORKS = {
    "encoder layer": Network(_encoder_layer, (64, 128, 384), (2, 5, 384)),
    "residual network": Network(_residual_network, (32, 3, 224, 224), (2, 3, 12, 12)),
}
