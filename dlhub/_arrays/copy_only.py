"""Arrays whose values DLPack can't describe where they lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dlhub._arrays.view import View
from dlhub._base.devices import Device
from dlhub._base.dtypes import DType
from dlhub._base.text import array_text


class Reason(NamedTuple):
    """Why an array is copied, and how to avoid that."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class CopyOnlyArray:
    """An array that DLPack can't describe where it lies, such as a big-endian one.

    A reader gives it in place of a View.
    """

    shape: tuple[int, ...]
    dtype: DType
    device: Device
    framework: str
    reason: Reason
    fetch: Callable[[], View]  # the values, in fresh row-major memory
    store: Callable[[View], object] | None = None  # writes them back; None if read-only
    footprint: View | None = None  # the memory that `store` writes

    @property
    def readonly(self) -> bool:
        return self.store is None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * max(self.dtype.bits, 8) // 8 * self.dtype.lanes

    def __repr__(self) -> str:
        return f"{array_text(self.dtype, self.shape)} {self.framework} {self.device}"
