"""Casting CUDA arrays where they are. The host waits only to learn whether integers fit."""

import ctypes
import math

from dlhub._arrays.cast_code import ENTRY, CastForm, Storage, cast_code, integer_range
from dlhub._arrays.framework import origin_of
from dlhub._arrays.memory import allocate, copy_into, duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag, item_bits
from dlhub._base.devices import Device
from dlhub._base.dtypes import INT, UINT, DType
from dlhub._base.errors import ExchangeError
from dlhub._cuda.ptx import THREADS, PtxKernel, host_flag

_MAX_BLOCKS = 4096  # enough to fill any GPU. Each thread that meets a misfit writes to the host.
_kernels: dict[tuple[Device, CastForm], PtxKernel] = {}


def fits_on_device(source: View, dtype: DType, scope: StreamScope) -> bool:
    """Whether `dtype` holds each of the source's integers."""
    if not _may_overflow(source.dtype, dtype):
        return True
    return _run(None, _aligned(source, scope), Storage(dtype), scope, checks=True)


def cast_on_device(destination: View, source: View, scope: StreamScope, *, checks: bool) -> bool:
    """Cast between two CUDA arrays. False if it `checks`, and an integer didn't fit."""
    storage, dtype = _storage(destination), destination.dtype
    if storage.is_packed and not destination.contiguous:
        raise ExchangeError(
            f"is strided {dtype} on {destination.device}, where dlhub can't repack parts of bytes. "
            "Make it contiguous first"
        )
    if destination.device == source.device and _is_aligned(destination):
        checks = checks and _may_overflow(source.dtype, dtype)
        return _run(destination, _aligned(source, scope), storage, scope, checks=checks)
    scope.refuse_capture(source.device, "would be cast through a temporary copy")
    needs = Needs(padded=has_flag(destination, Flag.PADDED))
    cast = allocate(source.shape, dtype, source.device, needs, scope, origin_of(source))
    fits = cast_on_device(cast, source, scope, checks=checks)
    if destination.device != source.device and not destination.contiguous:
        cast = duplicate(cast, destination.device, needs, scope, origin_of(destination))
    copy_into(destination, cast, scope)
    return fits


def _may_overflow(given: DType, wanted: DType) -> bool:
    if wanted.code not in (INT, UINT):
        return False
    (lowest, highest), (low, high) = integer_range(given), integer_range(wanted)
    return lowest < low or highest > high


def _storage(view: View) -> Storage:
    return Storage(view.dtype, item_bits(view) < 8)


def _is_aligned(view: View) -> bool:
    return view.data_ptr % _storage(view).part_bytes == 0


def _aligned(source: View, scope: StreamScope) -> View:
    if _is_aligned(source):
        return source
    scope.refuse_capture(source.device, "would be cast through a temporary copy")
    return duplicate(source, source.device, Needs(), scope, origin_of(source))


def _run(
    destination: View | None, source: View, storage: Storage, scope: StreamScope, *, checks: bool
) -> bool:
    """With no destination it only checks."""
    count, device = math.prod(source.shape), source.device
    if count == 0:
        return True
    if checks and scope.is_capturing(device):
        raise ExchangeError(
            f"is {source.dtype}, and checking that it fits {storage.dtype} can't be captured in a "
            "CUDA graph. Cast it in its own framework"
        )
    axes = _axes(source, destination or source, storage)
    form = CastForm(_storage(source), storage, len(axes), checks, destination is not None)
    kernel = _kernel(form, device, scope)
    for view in filter(None, (source, destination)):
        scope.use(view)

    def launch(flag: int) -> None:
        words = [destination.data_ptr if destination else 0, source.data_ptr, flag, count]
        blocks = min(-(-count // (THREADS * form.group)), _MAX_BLOCKS)
        kernel.launch(blocks, [*words, *(n for axis in axes for n in axis)], scope.stream(device))

    if not checks:
        launch(0)
        return True
    with host_flag(device) as flag:
        launch(ctypes.addressof(flag))
        scope.synchronize(device)
        return not flag.value


def _kernel(form: CastForm, device: Device, scope: StreamScope) -> PtxKernel:
    if (device, form) not in _kernels:
        if scope.is_capturing(device):
            raise ExchangeError(
                f"needs a cast to {form.destination.dtype} that isn't loaded yet, which can't be "
                "captured in a CUDA graph. Convert it once before the capture"
            )
        _kernels[device, form] = PtxKernel(cast_code(form), ENTRY, device)
    return _kernels[device, form]


def _axes(source: View, destination: View, storage: Storage) -> list[tuple[int, int, int]]:
    """Each axis's size and strides, in the order of the destination's memory, innermost first.

    Axes that continue one another on both sides are merged, which saves the kernel a division.
    """
    to, of = storage.stride_unit, _storage(source).stride_unit
    given = zip(source.shape, destination.strides, source.strides, strict=True)
    axes: list[tuple[int, int, int]] = []
    for size, put, get in sorted(given, key=lambda axis: abs(axis[1])):
        if size == 1:
            continue
        put, get = put * to, get * of
        if axes and (put, get) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            inner_size, put, get = axes.pop()
            size *= inner_size
        axes.append((size, put, get))
    return axes or [(1, 0, 0)]
