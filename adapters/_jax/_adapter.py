"""Reading and making JAX arrays."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.capabilities import Reader, Receiver, Streams
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.protocols import read_dlpack
from dlhub._arrays.registry import framework_named
from dlhub._arrays.view import View, to_capsule, with_flag, without_flag
from dlhub._base.aliases import Array, Place
from dlhub._base.devices import CPU, Device, encode_device
from dlhub._base.dtypes import (
    INT,
    SCALARS,
    STANDARD_DTYPES,
    UINT,
    DType,
    encode_dtype,
    parse_dtype,
    scalar_of,
)
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native
from dlhub._cuda.streams import Stream
from dlhub.adapters._jax._donation import forbid_donation

_SMALL = ("float16", "bfloat16", "int2", "uint2", "int4", "uint4", "float4_e2m1fn")
_DTYPES = STANDARD_DTYPES | {
    DType(name) for name in SCALARS if name in _SMALL or name.startswith("float8")
}
_NARROWED = {
    DType(f"{kind}{2 * bits}"): DType(f"{kind}{bits}")
    for kind, bits in [("int", 32), ("uint", 32), ("float", 32), ("complex", 64)]
}


class QuickDLPack(NamedTuple):
    """jaxlib's private DLPack functions, which are far quicker than the public ones."""

    to_array: Callable[..., Array]
    to_capsule: Callable[..., Array]

    def export_on(self, array: Array, index: int, stream: int) -> Array:
        if array.sharding.device_set == {_gpus().get(index)}:
            return self.to_capsule(array, stream)
        return None

    def adopt(self, view: View, stream: int) -> Array:
        gpu = _gpu(device := view.device)
        entry = gpu.get_stream_for_external_ready_events()
        Stream(device, entry).wait_for(Stream(device, stream))
        return self.to_array(to_capsule(view, versioned=False), gpu, entry, False)


def find_quick_dlpack() -> QuickDLPack:
    """Raises unless memory goes in and out through them unchanged, and with no copy."""
    from jaxlib import _jax

    quick = QuickDLPack(_jax.dlpack_managed_tensor_to_buffer, _jax.buffer_to_dlpack_managed_tensor)
    given = _native.allocate((2, 3), encode_dtype(DType("int16")), 64, False, True)
    host = jax.local_devices(backend="cpu")[0]
    array = quick.to_array(to_capsule(given, versioned=False), host, None, False)
    back = _native.from_capsule(quick.to_capsule(array, None))
    facts = {(v.data_ptr, v.shape, v.strides, v.dtype, v.device) for v in (given, back)}
    if not is_concrete(type(array)) or len(facts) > 1:
        raise LookupError("jaxlib's DLPack functions don't behave as they did")
    return quick


def import_publicly(capsule: Array, place: Place, stream: None, copy: bool) -> Array:
    """`QuickDLPack.to_array` for host memory, by JAX's public import."""
    producer = SimpleNamespace(
        __dlpack__=lambda **_: capsule, __dlpack_device__=lambda: encode_device(CPU)
    )
    with jax.ensure_compile_time_eval():
        return jax.dlpack.from_dlpack(producer, device=place)


class JaxAdapter(Adapter):
    """JAX's arrays and tracers."""

    name = "jax"
    devices = ("cpu", "cuda")
    alignment = 64
    keeps_readonly = True

    def __init__(self, import_on_host: Callable[..., Array]) -> None:
        hosts = jax.local_devices(backend="cpu")
        self.route = _native.jax_route(import_on_host, jax.config, hosts[0], len(hosts) > 1)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, jax.Array | jax.core.Tracer)

    def view(self, array: Array, stream: StreamSource) -> View:
        view = _native.read(array, self.route) or read_dlpack(array, stream)
        return with_flag(view, Flag.READ_ONLY)

    def wrap(self, view: View) -> Array:
        return self.wrap_on(view, None)

    def wrap_on(self, view: View, place: Place) -> Array:
        """`wrap`, on a chosen one of JAX's host devices."""
        if view.dtype.bits < 8:
            if view.device != CPU:
                raise ExchangeError(f"is {view.dtype}, which JAX takes only with device='cpu'")
            with jax.ensure_compile_time_eval():
                values = framework_named("numpy").adapter.wrap(view)
                return jax.device_put(values, place).block_until_ready()
        if view.device == CPU:
            like = () if place is None else (SimpleNamespace(device=place),)
            return _native.wrap(self.route, view, *like)
        # JAX asks for a legacy capsule, which can't carry the flag, and never writes.
        unflagged = without_flag(view, Flag.READ_ONLY)
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(unflagged, device=_gpu(view.device))

    def supports(self, dtype: DType) -> bool:
        return dtype in _DTYPES and _narrowed(dtype) is None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Array:
        # Memory from XLA's pool, which has taken most of the card.
        with jax.disable_jit(False):
            return _allocator(shape, dtype, _gpu(device))()


class JaxReader(Reader):
    """Reads arrays that are on one device, and gathers the others."""

    immutable = True

    def read(self, array: Array, stream: StreamSource) -> View | CopyOnlyArray:
        if isinstance(array, jax.core.Tracer):
            raise ExchangeError(
                "is a JAX tracer, which has no values yet. Inside jit, grad or vmap, call a dlhub "
                "kernel or a function made by dlhub.bridge"
            )
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            raise ExchangeError("must hold numbers, got a PRNG key. Pass jax.random.key_data(key)")
        if array.is_deleted():
            raise ExchangeError(
                "is a JAX array that was deleted or donated. Use the donating call's result"
            )
        if (dtype := parse_dtype(array.dtype.name)) is None:
            raise ExchangeError(f"must have a dtype that DLPack has, got {array.dtype}. Cast it")
        if not array.is_fully_addressable:
            raise ExchangeError("has shards in other processes. Gather it with process_allgather")
        if dtype.bits < 8 and dtype != DType("float4_e2m1fn"):
            reason = Reason(f"JAX doesn't export {dtype}", "keep it packed in a uint8 array")
            return self._on_host(array, dtype, reason)
        if len(devices := array.devices()) == 1:
            return self.adapter.view(array, stream)
        reason = Reason(f"it is spread over {len(devices)} devices", "put it on one device")
        first = min(devices, key=lambda device: device.id)
        if first.platform == "cpu":
            return self._on_host(array, dtype, reason)

        def gather() -> View:
            return self.adapter.view(jax.device_put(array, first), stream)

        return CopyOnlyArray(
            array.shape, dtype, Device(_name(first)), self.adapter.name, reason, gather
        )

    def widened(
        self, array: Array, source: View | CopyOnlyArray, dtype: DType, stream: StreamSource
    ) -> CopyOnlyArray | None:
        if not stands_for(source.dtype, dtype):
            return None
        reason = Reason(
            f"it is widened to {dtype}, which JAX lacks while x64 is off",
            f"enable x64, or compile for {source.dtype}",
        )
        if source.device == CPU:
            return self._on_host(array, dtype, reason)

        def fetch() -> View:
            with jax.enable_x64(), jax.ensure_compile_time_eval():
                return self.adapter.view(
                    jax.device_put(array, _gpu(source.device)).astype(str(dtype)), stream
                )

        return CopyOnlyArray(array.shape, dtype, source.device, self.adapter.name, reason, fetch)

    def _on_host(self, array: Array, dtype: DType, reason: Reason) -> CopyOnlyArray:
        def fetch() -> View:
            view = _native.allocate(array.shape, encode_dtype(dtype), 0, True, False)
            whole = framework_named("numpy").adapter.wrap(view)
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    whole[shard.index] = np.asarray(shard.data)
            return view

        return CopyOnlyArray(array.shape, dtype, CPU, self.adapter.name, reason, fetch)


class JaxReceiver(Receiver):
    """The way into JAX, which may have several host devices and no 64-bit types."""

    adapter: JaxAdapter
    padded = True

    def deliver(self, view: View, place: Place = None) -> Array:
        return self.adapter.wrap_on(view, place)

    def share(self, view: View, place: Place = None) -> Array:
        array = self.deliver(view, place)
        forbid_donation(array, view)
        return array

    def needs(self, contiguous: bool | None = None, align: int | None = None) -> Needs:
        # JAX takes a transpose, but keeps its layout, which a compiled function may then reject.
        needs = super().needs(contiguous, align)
        return needs._replace(layout=Layout.DENSE) if contiguous is False else needs

    def is_finished(self, array: Array, place: Place) -> bool:
        return self.adapter.owns(type(array)) and (place is None or array.devices() == {place})

    def locate(self, thing: object) -> tuple[str, Place] | None:
        if is_concrete(type(thing)):
            array: Array = thing
            thing = min(array.sharding.device_set, key=lambda device: device.id)
        return (_name(thing), thing) if isinstance(thing, jax.Device) else None

    def lacks(self, dtype: DType) -> ExchangeError:
        if narrowed := _narrowed(scalar_of(dtype)):
            return ExchangeError(
                f"is {dtype}, which JAX would silently make {narrowed} while x64 is off. "
                "Convert it with narrow=True (after to='numpy', if it is a call's result), or call "
                "jax.config.update('jax_enable_x64', True)"
            )
        return super().lacks(dtype)

    def narrowed(self, dtype: DType) -> DType | None:
        return _narrowed(dtype)

    def import_cost(self, dtype: DType) -> Reason | None:
        if dtype.bits < 8:
            return Reason(f"JAX doesn't import {dtype}", "keep it packed in a uint8 array")
        return None


class JaxStreams(Streams):
    """XLA's streams, which can be followed but not used."""

    def last(self, device: Device) -> Stream | None:
        # XLA lets imported memory go once its last use is queued. One more computation follows it.
        if (gpu := _gpus().get(device.index)) is None:
            return None
        entry = gpu.get_stream_for_external_ready_events()
        self.adapter.empty((1,), DType("uint8"), device).__dlpack__(stream=entry)
        return Stream(device, entry, keeper=gpu)


def is_concrete(cls: type) -> bool:
    return issubclass(cls, jax.Array) and not issubclass(cls, jax.core.Tracer)


def is_made_natively(dtype: DType) -> bool:
    return dtype in _DTYPES and dtype.bits >= 8  # the route minds x64 itself


def report() -> str:
    """Its line in `python -m dlhub`."""
    gpus = [f"cuda:{index}" for index in _gpus()]
    remedy = "" if gpus else ". For a GPU, install JAX's CUDA plugin: jax[cuda13]"
    return f"{jax.__version__}; {', '.join(['cpu', *gpus])}{remedy}"


def stands_for(given: DType, wanted: DType) -> bool:
    """Whether JAX holds `given` integers in place of the `wanted` ones, as x64 is off."""
    return given.code in (INT, UINT) and _narrowed(wanted) == given


def _narrowed(dtype: DType) -> DType | None:
    return None if jax.enable_x64.value else _NARROWED.get(dtype)


def _name(device: Place) -> str:
    return "cpu" if device.platform == "cpu" else f"{device.platform}:{device.local_hardware_id}"


@functools.lru_cache(maxsize=256)
def _allocator(shape: tuple[int, ...], dtype: DType, place: Place) -> Callable[[], jax.Array]:
    """An executable: its result is always a buffer of its own, and no enclosing trace sees it."""
    sharding = jax.sharding.SingleDeviceSharding(place)
    empty = functools.partial(
        jax.lax.empty, shape, np.dtype(str(dtype))
    )  # jnp.empty fills with zeros
    return jax.jit(empty, out_shardings=sharding).lower().compile()


@functools.cache
def _gpus() -> dict[int, Place]:
    return {each.local_hardware_id: each for each in jax.local_devices() if each.platform == "gpu"}


def _gpu(device: Device) -> Place:
    if gpu := _gpus().get(device.index):
        return gpu
    raise ExchangeError(
        f"can't go to {device}, which this JAX doesn't see. Install JAX's CUDA plugin, or pass "
        "device='cpu'"
    )
