"""Where memory lives."""

import functools
import re
from dataclasses import dataclass

from dlhub._base.errors import ArgumentError, suggestion, type_name

CUDA = 2
_CODES = {
    "cpu": 1,
    "cuda": CUDA,
    "opencl": 4,
    "vulkan": 7,
    "metal": 8,
    "vpi": 9,
    "rocm": 10,
    "ext_dev": 12,
    "oneapi": 14,
    "webgpu": 15,
    "hexagon": 16,
    "maia": 17,
    "trn": 18,
    "tpu": 19,
    "ascend": 21,
}
# Pinned memory counts as the host's, and managed memory as its GPU's.
_TYPES = {code: name for name, code in _CODES.items()} | {
    3: "cpu",
    11: "cpu",
    20: "cpu",
    13: "cuda",
}
DEVICE_TYPES = tuple(_CODES)
_ALIASES = {"gpu": "cuda", "mps": "metal", "hip": "rocm", "xpu": "oneapi"}


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """A device, from its name, or from its type and index.

    >>> Device("CUDA:1") == Device("cuda", 1), str(Device("cpu"))
    (True, 'cpu')
    """

    __module__ = "dlhub"

    type: str
    """Its kind, such as "cpu" or "cuda"."""
    index: int
    """Which one of its kind it is. The CPU's is always 0."""

    def __init__(self, type: "str | Device", index: int | None = None) -> None:
        if not isinstance(type, str | Device):
            raise ArgumentError(f"a device must be a name such as 'cuda:1', got {type_name(type)}")
        text = str(type) if index is None else f"{type}:{index}"
        name, _, number = (part.strip() for part in text.lower().partition(":"))
        name = _ALIASES.get(name, name)
        if name not in _CODES or not re.fullmatch(r"[0-9]{0,9}", number):
            hint = "" if name in _CODES else suggestion(name, _CODES)
            raise ArgumentError(f"unknown device {text!r}.{hint} Use 'cpu', 'cuda' or 'cuda:1'")
        vars(self).update(type=name, index=0 if name == "cpu" else int(number or 0))

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"


CPU = Device("cpu")


def encode_device(device: Device) -> tuple[int, int]:
    """The fields of a `DLDevice`."""
    return _CODES[device.type], device.index


@functools.lru_cache(maxsize=256)
def decode_device(code: int, index: int) -> Device:
    return Device(_TYPES.get(code, f"DLPack device type {code}"), index)
