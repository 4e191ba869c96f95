"""The hub's one description of an array.

`View` is public, so what the rest of dlhub needs of one beyond that is in the functions below it.
"""

import atexit
import numbers
from typing import Any, Protocol

from dlhub._arrays.needs import Flag, Needs
from dlhub._base import html
from dlhub._base.aliases import Array, StreamLike
from dlhub._base.devices import CPU, Device, decode_device, encode_device
from dlhub._base.dtypes import DType, decode_dtype, encode_dtype
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._base.extension import _native
from dlhub._base.text import array_text, byte_size
from dlhub._cuda.streams import Stream

Shape = tuple[int, ...]

_MAX_ALIGNMENT_SHOWN = 4096
_UNSAID = Flag.READ_ONLY | Flag.PADDED  # by a legacy capsule


class View(_native.Descriptor):
    """An array's memory, which it keeps alive. Made by `dlhub.view`; a complete DLPack producer."""

    __module__ = "dlhub"
    __slots__ = ()
    __dlpack_c_exchange_api__ = _native.EXCHANGE_TABLE

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 4096, that divides the first element's address."""
        address = (self.data_ptr + self._byte_offset) | _MAX_ALIGNMENT_SHOWN
        return address & -address

    @property
    def framework(self) -> str:
        """Where it came from; "dlpack" for capsules and unknown producers."""
        return "dlpack" if self._framework is None else self._framework.name

    @staticmethod
    def from_dltensor(address: int, *, owner: object) -> "View":
        """Describe the `DLTensor` at `address`. `owner` need keep only its data alive."""
        is_integer = isinstance(address, numbers.Integral)
        if not is_integer or not 4096 <= address < 2**63 or address % 8:
            raise ArgumentError(
                "address must be that of a DLTensor, got "
                f"{hex(address) if is_integer else type_name(address)}. "
                "Pass an int, such as ctypes.addressof(tensor)"
            )
        with naming_errors("the DLTensor"):
            return _native.from_address(int(address), 0, owner)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self._on_host else encode_device(self.device)

    def __dlpack__(
        self,
        *,
        stream: StreamLike = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Array:
        """Export a capsule, as the array API standard specifies.

        A legacy capsule has no flags, so read-only or padded memory is copied into one.
        """
        versioned = max_version is not None and max_version[0] >= 1
        is_plain = stream is dl_device is None and not copy and self._on_host
        if is_plain and (versioned or not self._flags & _UNSAID):
            return self._capsule(versioned)
        device = self.device if dl_device is None else self._requested(dl_device)
        flagged = not versioned and self._flags & _UNSAID
        if copy is False and (flagged or device != self.device):
            raise ExchangeError(
                f"a view on {self.device} can't be shared on {device}. Pass copy=None"
                if device != self.device
                else "a legacy capsule can't say that memory is read-only or padded. "
                "Pass max_version=(1, 0), or copy=None"
            )
        copies = bool(copy or flagged or device != self.device)
        _check_stream(stream, device)
        with naming_errors("the view"):
            view = _exporter.prepare(self, device, stream, copies=copies, versioned=versioned)
        return view._capsule(versioned, copies)

    def _requested(self, dl_device: tuple[int, int]) -> Device:
        try:
            return decode_device(int(dl_device[0]), int(dl_device[1]))
        except ArgumentError as error:
            raise ExchangeError(f"can't export to dl_device={dl_device}: {error}") from None

    def _order_before(self, stream: int) -> None:
        _exporter.order_before(self, stream)

    def __reduce__(self) -> Any:
        raise ArgumentError("a View describes this process's memory. Pickle the array instead")

    def __repr__(self) -> str:
        notes = ["contiguous" if self.contiguous else "strided"] + ["readonly"] * self.readonly
        return " ".join(
            [array_text(self.dtype, self.shape), self.framework, str(self.device), *notes]
        )

    def _repr_html_(self) -> str:
        facts = f"strides {self.strides} · {byte_size(self.nbytes)}"
        return html.view(
            repr(self), f"{facts} · aligned to {self.alignment}", self.shape, self.strides
        )


class Exporter(Protocol):
    """The part of an export that copies or orders streams, and so needs the frameworks."""

    def prepare(
        self, view: View, device: Device, stream: StreamLike, *, copies: bool, versioned: bool
    ) -> View:
        """`view` or a copy of it, on `device` and ready on `stream`."""

    def order_before(self, view: View, stream: int) -> None:
        """Make `stream` wait until `view`'s values are ready."""


_exporter: Exporter


def set_exporter(exporter: Exporter) -> None:
    global _exporter
    _exporter = exporter


def redescribe(
    view: View,
    *,
    shape: Shape | None = None,
    strides: Shape | None = None,
    dtype: DType | None = None,
    device: Device | None = None,
    flags: int | None = None,
    owner: object = None,
) -> View:
    """`view` with some fields replaced. A new shape is row-major unless strides come with it."""
    if owner is None:
        owner = view if view._unclaimed else view._owner
    other = _native.describe(
        view.data_ptr,
        view.shape if shape is None else shape,
        view.strides if shape is None else strides,
        encode_dtype(dtype or view.dtype),
        encode_device(device or view.device),
        view._flags if flags is None else flags,
        owner,
        view._byte_offset,
    )
    other._framework, other._stream = view._framework, view._stream
    return other


def with_flag(view: View, flag: Flag) -> View:
    return redescribe(view, flags=view._flags | flag)


def without_flag(view: View, flag: Flag) -> View:
    return redescribe(view, flags=view._flags & ~flag)


def has_flag(view: View, flag: Flag) -> bool:
    return bool(view._flags & flag)


def item_bits(view: View) -> int:
    """The bits from one element to the next in packed memory, with lanes and padding."""
    return view._item_bits


def byte_span(view: View) -> tuple[int, int]:
    """The lowest address that it touches, and the one past the highest."""
    return view._span


def may_overlap_itself(view: View) -> bool:
    """A quick test from the strides, which errs towards True."""
    return view._may_overlap_itself


def misfit(view: View, needs: Needs) -> int:
    """The `Misfit` bits of all that it lacks. The native path makes this same test."""
    return view._misfit(needs)


def required_alignment(view: View, needs: Needs) -> int:
    return view._required_alignment(needs)


def owner_of(view: View) -> object:
    """What keeps its memory alive."""
    return view._owner


def claim(view: View) -> None:
    """Consume the capsule that it was read from, which until now has only been looked at."""
    view._claim()


def to_capsule(view: View, *, versioned: bool) -> Array:
    """A DLPack capsule over the same memory, with no copy and no ordering."""
    return view._capsule(versioned)


def ready_stream(view: View) -> Stream | None:
    """The CUDA stream on which its values are ready, if that isn't just its framework's."""
    return view._stream


def mark_ready_on(view: View, stream: Stream | None) -> None:
    view._stream = stream


def write_alias(view: View) -> Array:
    """The array through which its framework is told of a write to it, or None."""
    return view._write_alias


def keep_write_alias(view: View, alias: Array) -> None:
    view._write_alias = alias


def _check_stream(stream: StreamLike, device: Device) -> None:
    if stream is not None and device == CPU:
        raise ExchangeError(f"stream must be None on the CPU, got {stream!r}. Leave it out")
    if stream == 0 and device.type == "cuda":
        raise ExchangeError("stream 0 is ambiguous in DLPack. Pass 1 for the legacy stream")


_native.connect(View, ExchangeError, decode_dtype, decode_device)
atexit.register(_native.close)
