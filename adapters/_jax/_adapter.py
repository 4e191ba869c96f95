"""Reading and making JAX arrays."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax

from dlhub import _native
from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import redescribe
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.protocols import read_dlpack
from dlhub._arrays.registry import adapter_named
from dlhub._arrays.view import View
from dlhub._base.devices import CPU, Device
from dlhub._base.dtypes import SCALARS, STANDARD_DTYPES, DType, encode_dtype, parse_dtype, scalar_of
from dlhub._base.errors import ExchangeError
from dlhub._cuda.streams import Stream

if TYPE_CHECKING:
    from dlhub.kernels._arguments import Invocation

_SMALL = ("float16", "bfloat16", "int2", "uint2", "int4", "uint4", "float4_e2m1fn")
_DTYPES = STANDARD_DTYPES | {
    DType(name) for name in SCALARS if name in _SMALL or name.startswith("float8")
}
_NARROWED = {
    DType(f"{kind}{2 * bits}"): DType(f"{kind}{bits}")
    for kind, bits in [("int", 32), ("uint", 32), ("float", 32), ("complex", 64)]
}


def find_quick_import() -> Callable[..., Any] | None:
    """jaxlib's private DLPack import, far quicker than the public one, if it takes our call."""
    trial = _native.allocate((1,), encode_dtype(DType("uint8")), 0, False, True)
    try:
        function: Callable[..., Any] = _jax.dlpack_managed_tensor_to_buffer
        function(trial._capsule(False), jax.local_devices(backend="cpu")[0], None, False)
    except (AttributeError, TypeError):
        return None
    return function


class JaxAdapter(Adapter):
    name = "jax"
    devices = ("cpu", "cuda")
    alignment = 64
    keeps_readonly = True
    _padded = True
    _immutable = True

    def __init__(self, quick_import: Callable[..., Any] | None) -> None:
        hosts = jax.local_devices(backend="cpu")
        self._imports_quickly = quick_import is not None
        self._route = _native.jax_route(quick_import, jax.config, hosts[0], len(hosts) > 1)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, jax.Array | jax.core.Tracer)

    def view(self, array: Any, stream: StreamSource) -> View:
        view = _native.read(array, self._route) or read_dlpack(array, stream)
        return redescribe(view, flags=view._flags | Flag.READ_ONLY)

    def wrap(self, view: View) -> Any:
        return self._deliver(view)

    def supports(self, dtype: DType) -> bool:
        return dtype in _DTYPES and self._narrowed(dtype) is None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Any:
        # Memory from XLA's pool, which has taken most of the card.
        with jax.disable_jit(False):
            return _allocator(shape, dtype, _gpu(device))()

    def _export_on(self, array: Any, index: int, stream: int) -> Any:
        if array.sharding.device_set == {_gpus().get(index)}:
            return _jax.buffer_to_dlpack_managed_tensor(array, stream)
        return None

    def _adopt(self, view: View, stream: int) -> Any:
        gpu = _gpu(device := view.device)
        entry = gpu.get_stream_for_external_ready_events()
        Stream(device, entry).wait_for(Stream(device, stream))
        return _jax.dlpack_managed_tensor_to_buffer(view._capsule(False), gpu, entry, False)

    def _last_stream(self, device: Device) -> Stream | None:
        # XLA lets imported memory go once its last use is queued. One more computation follows it.
        if (gpu := _gpus().get(device.index)) is None:
            return None
        entry = gpu.get_stream_for_external_ready_events()
        self.empty((1,), DType("uint8"), device).__dlpack__(stream=entry)
        return Stream(device, entry, keeper=gpu)

    def _report(self) -> str:
        gpus = [f"cuda:{index}" for index in _gpus()]
        remedy = "" if gpus else ". For a GPU, install JAX's CUDA plugin: jax[cuda13]"
        return f"{jax.__version__}; {', '.join(['cpu', *gpus])}{remedy}"

    def _routes(self, cls: type) -> bool:
        return cls is _jax.ArrayImpl

    def _shares(self, dtype: DType) -> bool:
        return dtype in _DTYPES and dtype.bits >= 8  # the route minds x64 itself

    def _read(self, array: Any, stream: StreamSource) -> View | CopyOnlyArray:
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
            return self.view(array, stream)
        reason = Reason(f"it is spread over {len(devices)} devices", "put it on one device")
        first = min(devices, key=lambda device: device.id)
        if first.platform == "cpu":
            return self._on_host(array, dtype, reason)

        def gather() -> View:
            return self.view(jax.device_put(array, first), stream)

        return CopyOnlyArray(array.shape, dtype, Device(_name(first)), self.name, reason, gather)

    def _on_host(self, array: Any, dtype: DType, reason: Reason) -> CopyOnlyArray:
        def fetch() -> View:
            view = _native.allocate(array.shape, encode_dtype(dtype), 0, True, False)
            whole = adapter_named("numpy").wrap(view)
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    whole[shard.index] = np.asarray(shard.data)
            return view

        return CopyOnlyArray(array.shape, dtype, CPU, self.name, reason, fetch)

    def _needs(self, contiguous: bool | None = None, align: int | None = None) -> Needs:
        # JAX takes a transpose, but keeps its layout, which a compiled function may then reject.
        needs = super()._needs(contiguous, align)
        return needs._replace(layout=Layout.DENSE) if contiguous is False else needs

    def _deliver(self, view: View, place: Any = None) -> Any:
        if view.dtype.bits < 8:
            if view.device != CPU:
                raise ExchangeError(f"is {view.dtype}, which JAX takes only with device='cpu'")
            with jax.ensure_compile_time_eval():
                values = adapter_named("numpy").wrap(view)
                return jax.device_put(values, place).block_until_ready()
        if view.device == CPU and self._imports_quickly:
            like = () if place is None else (SimpleNamespace(device=place),)
            return _native.wrap(self._route, view, *like)
        if view.device != CPU:
            place = _gpu(view.device)
        # JAX asks for a legacy capsule, which can't carry the flag, and never writes.
        unflagged = redescribe(view, flags=view._flags & ~Flag.READ_ONLY)
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(unflagged, device=place)

    def _is_finished(self, array: Any, place: Any) -> bool:
        return self.owns(type(array)) and (place is None or array.devices() == {place})

    def _locate(self, thing: Any) -> tuple[str, Any] | None:
        if isinstance(thing, _jax.ArrayImpl):
            thing = min(thing.sharding.device_set, key=lambda device: device.id)
        return (_name(thing), thing) if isinstance(thing, jax.Device) else None

    def _lacks(self, dtype: DType) -> ExchangeError:
        if narrowed := self._narrowed(scalar_of(dtype)):
            return ExchangeError(
                f"is {dtype}, which JAX would silently make {narrowed} while x64 is off. "
                "Convert it with narrow=True, or call jax.config.update('jax_enable_x64', True)"
            )
        return super()._lacks(dtype)

    def _narrowed(self, dtype: DType) -> DType | None:
        return None if jax.config.jax_enable_x64 else _NARROWED.get(dtype)

    def _import_cost(self, dtype: DType) -> Reason | None:
        if dtype.bits < 8:
            return Reason(f"JAX doesn't import {dtype}", "keep it packed in a uint8 array")
        return None

    def _is_traced(self, array: Any) -> bool:
        return isinstance(array, jax.core.Tracer)

    def _call_traced(self, kernel: Any, invocation: "Invocation") -> Any:
        from dlhub.adapters._jax import _kernels

        return _kernels.call_traced(kernel, invocation)

    def _bridge_traced(self, function: Any, arrays: list[Any]) -> list[Any]:
        from dlhub.adapters._jax import _bridge

        return _bridge.call_foreign(function, arrays)

    def _differentiate(self, function: Any, arrays: list[Any], wanted: list[bool]) -> Any:
        from dlhub.adapters._jax import _bridge

        return _bridge.differentiate(function, arrays, wanted)


def _name(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else f"{device.platform}:{device.local_hardware_id}"


@functools.lru_cache(maxsize=256)
def _allocator(shape: tuple[int, ...], dtype: DType, place: Any) -> Any:
    """An executable: its result is always a buffer of its own, and no enclosing trace sees it."""
    sharding = jax.sharding.SingleDeviceSharding(place)
    return jax.jit(lambda: jnp.empty(shape, str(dtype)), out_shardings=sharding).lower().compile()


@functools.cache
def _gpus() -> dict[int, Any]:
    return {each.local_hardware_id: each for each in jax.local_devices() if each.platform == "gpu"}


def _gpu(device: Device) -> Any:
    if gpu := _gpus().get(device.index):
        return gpu
    raise ExchangeError(
        f"can't go to {device}, which this JAX doesn't see. Install JAX's CUDA plugin, or pass "
        "device='cpu'"
    )
