"""Allocating and copying, on the host and on CUDA, and between them."""

import itertools
import math
import weakref

from dlhub._arrays.adapter import can_copy
from dlhub._arrays.framework import Framework, mark_pooled, origin_of
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.registry import frameworks_offering, loaded_frameworks
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import Shape, View, has_flag, item_bits, mark_ready_on, misfit, redescribe
from dlhub._base.devices import CPU, Device, encode_device
from dlhub._base.dtypes import INT, UINT, DType, decode_dtype, encode_dtype
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native
from dlhub._cuda import driver
from dlhub._cuda.releases import Lease

_CUDA_ALIGNMENT = 256
_MAX_BYTES = 1 << 40  # kMaxAllocation in native/host.cpp


def allocate(
    shape: Shape,
    dtype: DType,
    device: Device,
    needs: Needs,
    scope: StreamScope,
    framework: Framework | None = None,
    *,
    zeroed: bool = False,
) -> View:
    """A row-major array. On CUDA it comes from `framework`'s pool if that has one."""
    if device == CPU:
        return _native.allocate(shape, encode_dtype(dtype), needs.align, needs.padded, zeroed)
    bits = (max(dtype.bits, 8) if needs.padded else dtype.bits) * dtype.lanes
    nbytes = (math.prod(shape) * bits + 7) // 8
    if nbytes > _MAX_BYTES:
        raise ExchangeError(f"needs {nbytes} bytes, past the limit of 1 TiB. Work on it in pieces")
    if needs.align > _CUDA_ALIGNMENT:
        raise ExchangeError(
            f"can be aligned to {_CUDA_ALIGNMENT} bytes on CUDA, not {needs.align}. Ask for less"
        )
    stream = scope.stream(device)
    view = _from_pool(shape, dtype, nbytes, device, scope, framework) if framework else None
    if view is None or misfit(view, Needs(Layout.ROW_MAJOR, needs.align)):
        view = _from_driver(nbytes, device, scope)
    if (view.shape, view.dtype, view.readonly) != (shape, dtype, False):
        flags = Flag.PADDED if needs.padded else 0
        view = redescribe(view, shape=shape, dtype=dtype, flags=flags)
    scope.use(view)
    mark_ready_on(view, stream)
    if zeroed and nbytes:
        with driver.current(device):
            driver.zero(view.data_ptr, nbytes, stream.handle)
    return view


def _from_pool(
    shape: Shape,
    dtype: DType,
    nbytes: int,
    device: Device,
    scope: StreamScope,
    framework: Framework,
) -> View | None:
    if framework.streams.current(device) is None:
        scope.refuse_capture(device, f"would go to {framework.name}")
    if dtype.bits < 8 or not framework.adapter.supports(dtype):
        shape, dtype = (nbytes,), DType("uint8")
    if (array := framework.adapter.empty(shape, dtype, device)) is None:
        return None
    view = framework.adapter.view(array, scope.producer_stream)
    mark_pooled(view, framework, array)
    scope.catch_up(framework, device)
    return view


def _from_driver(nbytes: int, device: Device, scope: StreamScope) -> View:
    scope.refuse_capture(device, "needs memory from the driver")
    block = _Block(nbytes, device)
    lease, byte = Lease(block), (UINT, 8, 1)  # so that it is never freed during a capture
    view = _native.describe(block.address, (nbytes,), None, byte, encode_device(device), 0, lease)
    mark_ready_on(view, scope.stream(device))
    return view


class _Block:
    """Device memory from the driver, which is freed with this object."""

    def __init__(self, nbytes: int, device: Device) -> None:
        with driver.current(device):
            self.address = driver.allocate(nbytes)
        weakref.finalize(self, _free, self.address, device).atexit = False


def _free(address: int, device: Device) -> None:
    with driver.current(device):
        driver.free(address)


def _allocate_for_kernel(framework: Framework, shape: Shape, dtype: DType, device: Device) -> View:
    """What a function asks its environment for during the native call, which has set the stream."""
    with StreamScope(None, [framework], launches=True) as scope:
        return allocate(shape, dtype, device, Needs(), scope, framework)


_native.set_cuda_allocator(_allocate_for_kernel)


def check_staging(view: View, scope: StreamScope, framework: Framework) -> None:
    """Refuse, before a kernel has written anything, a CUDA array that can't go there and back."""
    if not (framework.streams.pools_per_graph and scope.can_hand_to(framework, view.device)):
        # Every replay would write to the copy, long after its pool has given it to someone else.
        scope.refuse_capture(view.device, "would be staged through a temporary copy")
    if not view.contiguous:
        _copier(view, view, scope)


def duplicate(
    source: View,
    device: Device,
    needs: Needs,
    scope: StreamScope,
    framework: Framework | None = None,
) -> View:
    """A row-major copy of `source` on `device`."""
    if source.device.type not in ("cpu", "cuda") or device.type not in ("cpu", "cuda"):
        raise ExchangeError(
            f"would have to be copied from {source.device} to {device}, and dlhub copies only on "
            "cpu and cuda. Make the copy in its own framework"
        )
    copy = allocate(source.shape, source.dtype, device, needs, scope, framework)
    copy_into(copy, source, scope)
    return copy


def copy_into(destination: View, source: View, scope: StreamScope) -> None:
    """`destination` is row-major, unless both are on one device."""
    here, there = source.device, destination.device
    if here == there == CPU:
        _native.copy(destination, source)
    elif source.nbytes == 0:
        return
    elif (
        source.contiguous and destination.contiguous and item_bits(source) == item_bits(destination)
    ):
        _copy_bytes(destination, source, scope)
    elif (
        here == there and item_bits(source) == item_bits(destination) and item_bits(source) % 8 == 0
    ):
        _copy_strided(destination, source, scope)
    elif here == CPU:
        copy_into(destination, duplicate(source, CPU, _packing_of(destination), scope), scope)
    elif not source.contiguous and item_bits(source) % 8 == 0:
        packed = duplicate(source, here, _packing_of(source), scope, origin_of(source))
        copy_into(destination, packed, scope)
    elif source.contiguous and destination.contiguous:  # bits are repacked on the host
        copy_into(destination, duplicate(source, CPU, _packing_of(source), scope), scope)
    else:
        raise ExchangeError(
            f"is strided {source.dtype} on {here}, where dlhub can't repack parts of bytes. "
            "Make it contiguous first"
        )


def _packing_of(view: View) -> Needs:
    return Needs(padded=has_flag(view, Flag.PADDED))


def _copy_bytes(destination: View, source: View, scope: StreamScope) -> None:
    device = source.device if destination.device == CPU else destination.device
    if CPU in (source.device, destination.device):
        scope.refuse_capture(device, "would be copied to or from the host")
    stream = scope.stream(device)
    scope.use(source, device)
    if destination.device != CPU:
        scope.use(destination)
    with driver.current(device):
        if source.device in (CPU, device):
            driver.copy(destination.data_ptr, source.data_ptr, source.nbytes, stream.handle)
        else:
            ends = destination.data_ptr, device, source.data_ptr, source.device
            driver.copy_between(*ends, source.nbytes, stream.handle)
        reads_later = source.device == CPU and not driver.is_pageable(source.data_ptr)
    if destination.device == CPU:
        scope.synchronize(device)
    elif reads_later:  # the caller may refill pinned memory as soon as this returns
        stream.synchronize()


def _copy_strided(destination: View, source: View, scope: StreamScope) -> None:
    framework = _copier(destination, source, scope)
    scope.use(source)
    scope.use(destination)
    with scope.handed_to(framework, source.device):
        framework.adapter.copy(*_as_words(destination, source))


def _copier(destination: View, source: View, scope: StreamScope) -> Framework:
    """The arrays' own framework if it can copy them, else any other that is imported."""
    own = filter(None, (origin_of(source), origin_of(destination)))
    for framework in itertools.chain(own, loaded_frameworks(), frameworks_offering("copies")):
        if can_copy(framework.adapter) and scope.can_hand_to(framework, source.device):
            return framework
    strides = (destination if source.contiguous else source).strides
    scope.refuse_capture(source.device, f"has strides {strides}")
    raise ExchangeError(
        f"has strides {strides} on {source.device}, and copying those takes CuPy or a CUDA build "
        "of torch. Import one of them, or make it contiguous first"
    )


def _as_words(*views: View) -> list[View]:
    """The same bytes as the widest integers that every framework has and that are aligned."""
    item = item_bits(views[0]) // 8
    width = math.gcd(8, item, *(view.data_ptr for view in views))
    per_item, extra_axis = item // width, item != width
    return [
        redescribe(
            view,
            shape=view.shape + (per_item,) * extra_axis,
            strides=tuple(stride * per_item for stride in view.strides) + (1,) * extra_axis,
            dtype=decode_dtype(INT, 8 * width, 1),
            flags=0,
        )
        for view in views
    ]
