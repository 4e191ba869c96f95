"""The hub's one description of an array."""

import atexit
import numbers
from typing import Any

from dlhub import _native
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base import html
from dlhub._base.devices import CPU, Device, decode_device, encode_device
from dlhub._base.dtypes import decode_dtype
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._base.text import array_text
from dlhub._cuda.streams import LEGACY, UNORDERED

_MAX_ALIGNMENT_SHOWN = 4096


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
        return "dlpack" if self._adapter is None else self._adapter.name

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
        return encode_device(self.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export a capsule, as the array API standard specifies.

        A legacy capsule has no flags, so read-only or padded memory is copied into one.
        """
        versioned = max_version is not None and max_version[0] >= 1
        device = self.device if dl_device is None else self._requested(dl_device)
        flagged = not versioned and self._flags & (Flag.READ_ONLY | Flag.PADDED)
        if copy is False and (flagged or device != self.device):
            raise ExchangeError(
                f"a view on {self.device} can't be shared on {device}. Pass copy=None"
                if device != self.device
                else "a legacy capsule can't say that memory is read-only or padded. "
                "Pass max_version=(1, 0), or copy=None"
            )
        copies = bool(copy or flagged or device != self.device)
        _check_stream(stream, device)
        on_cuda = device.type == "cuda"
        ordered = on_cuda and stream != UNORDERED
        adapters = [self._adapter] if self._adapter else []
        with (
            naming_errors("the view"),
            StreamScope((stream or LEGACY) if ordered else None, adapters) as work,
        ):
            needs = Needs(padded=versioned and bool(self._flags & Flag.PADDED))
            view = duplicate(self, device, needs, work, self._adapter) if copies else self
            if ordered:
                view = work.lend(view, None)
        return view._capsule(versioned, copies)

    def _requested(self, dl_device: tuple[int, int]) -> Device:
        try:
            return decode_device(int(dl_device[0]), int(dl_device[1]))
        except ArgumentError as error:
            raise ExchangeError(f"can't export to dl_device={dl_device}: {error}") from None

    def _order_before(self, stream: int) -> None:
        StreamScope(stream).read(self)

    def __reduce__(self) -> Any:
        raise ArgumentError("a View describes this process's memory. Pickle the array instead")

    def __repr__(self) -> str:
        notes = ["contiguous" if self.contiguous else "strided"] + ["readonly"] * self.readonly
        return " ".join(
            [array_text(self.dtype, self.shape), self.framework, str(self.device), *notes]
        )

    def _repr_html_(self) -> str:
        return html.view(self)


def _check_stream(stream: Any, device: Device) -> None:
    if stream is not None and device == CPU:
        raise ExchangeError(f"stream must be None on the CPU, got {stream!r}. Leave it out")
    if stream == 0 and device.type == "cuda":
        raise ExchangeError("stream 0 is ambiguous in DLPack. Pass 1 for the legacy stream")


_native.connect(View, ExchangeError, decode_dtype, decode_device)
atexit.register(_native.close)
