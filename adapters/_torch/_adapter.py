"""Reading and making torch tensors."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.capabilities import Reader, Receiver, Streams
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.framework import mark_origin
from dlhub._arrays.needs import Flag
from dlhub._arrays.registry import framework_named
from dlhub._arrays.view import View, byte_span, has_flag, redescribe
from dlhub._base.aliases import Array, Place, StreamLike
from dlhub._base.devices import Device, encode_device
from dlhub._base.dtypes import DType, encode_dtype
from dlhub._base.errors import ExchangeError, type_name
from dlhub._base.extension import _native
from dlhub._cuda.streams import Stream
from dlhub.adapters._torch._dtypes import FROM_TORCH, SHELLS, TO_TORCH
from dlhub.adapters._torch._holders import awaited, may_be_freed, may_be_saved
from dlhub.adapters._torch._probe import Probe

_Key = torch._C.DispatchKey


class TorchAdapter(Adapter):
    """torch's tensors. With no probe, they take the public route."""

    name = "torch"
    devices = ("cpu", "cuda", "rocm", "metal", "oneapi")
    layout = "forward"

    def __init__(self, probe: Probe | None) -> None:
        self.is_probed = probe is not None
        fields = None if probe is None else probe._asdict()
        self.route = _native.torch_route(
            Tensor,
            torch._C.TensorBase.untyped_storage,
            vars(forward_ad),
            SHELLS,
            fields,
            _allocation_samples(),
        )

    def owns(self, cls: type) -> bool:
        return issubclass(cls, Tensor)

    def view(self, array: Tensor, stream: StreamSource) -> View:
        return _native.read(array, self.route) or _read_publicly(array, self.route)

    def wrap(self, view: View) -> Array:
        if view.device.type == "cuda" and not torch.cuda.is_available():
            raise ExchangeError(
                f"is on {view.device}, and this torch has no CUDA. Install a CUDA build of torch, "
                "or pass device='cpu'"
            )
        return _native.wrap(self.route, view)

    def supports(self, dtype: DType) -> bool:
        return dtype in TO_TORCH

    def current_stream(self, device: Device) -> StreamLike:
        return torch.cuda.current_stream(device.index).cuda_stream if _has_cuda() else None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Array:
        return (
            torch.empty(shape, dtype=TO_TORCH[dtype], device=str(device)) if _has_cuda() else None
        )

    def copy(self, destination: View, source: View) -> None:
        # torch has no negative strides, so an axis that runs the other way is flipped.
        pairs = enumerate(zip(destination.strides, source.strides, strict=True))
        opposed = [axis for axis, (to, of) in pairs if (to < 0) != (of < 0)]
        values = self.wrap(_forwards(source))
        self.wrap(_forwards(destination)).copy_(values.flip(opposed) if opposed else values)


class TorchReader(Reader):
    """Reads dense tensors, and copies those whose values torch computes lazily."""

    adapter: TorchAdapter

    def read(self, array: Tensor, stream: StreamSource) -> View | CopyOnlyArray:
        if view := _native.read(array, self.adapter.route):
            return view
        if (plain := torch._C._functorch.unwrap_if_dead(array)) is not array:
            return self.read(plain, stream)  # it outlived the transform that wrapped it
        if (plain := awaited(array)) is not array:
            return self.read(plain, stream)
        _refuse_the_unreadable(array)
        if array._is_zerotensor():
            reason = Reason("it is a zero tensor, which has no memory", "clone it once")
            return self._copy_only(array, reason, None)
        if not array.is_conj() and not array.is_neg():
            if not self.adapter.is_probed and _may_be_sent(array):
                cause = "a DataLoader's worker frees the memory of a tensor that it sends"
                reason = Reason(cause, "call share_memory_() first")
                return self._copy_only(array, reason, self.adapter.view(array, stream))
            return _read_publicly(array, self.adapter.route)
        raw = array.detach()
        raw = raw.conj() if raw.is_conj() else raw
        raw = raw._neg_view() if raw.is_neg() else raw
        how = "conjugated" if array.is_conj() else "negated"
        reason = Reason(f"torch has {how} it lazily", "call resolve_conj().resolve_neg() once")
        return self._copy_only(array, reason, self.adapter.view(raw, stream))

    def _copy_only(self, array: Tensor, reason: Reason, footprint: View | None) -> CopyOnlyArray:
        values = array.detach()

        def fetch() -> View:
            try:
                copy = torch.zeros(values.shape, dtype=values.dtype, device=values.device)
            except RuntimeError as error:
                raise ExchangeError(
                    f"needs {values.nbytes} bytes, which torch can't allocate. Work on it in pieces"
                ) from error
            view = self.adapter.view(copy if footprint is None else copy.copy_(values), _no_stream)
            mark_origin(view, framework_named(self.adapter.name))
            return view

        def store(view: View) -> None:
            with torch.inference_mode(values.is_inference()):
                values.copy_(self.adapter.wrap(view))

        writable = footprint is not None and not footprint.readonly
        return CopyOnlyArray(
            tuple(array.shape),
            FROM_TORCH[array.dtype],
            Device(str(array.device)),
            self.adapter.name,
            reason,
            fetch,
            store if writable else None,
            footprint,
        )

    def may_be_saved(self, array: Tensor) -> bool:
        return may_be_saved(array)

    def may_be_freed(self, array: Tensor) -> bool:
        return may_be_freed(array)

    def pin(self, array: Tensor) -> None:
        array = awaited(array)
        if self.adapter.is_probed:
            _native.pin(array, self.adapter.route)
        elif array.is_cpu:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.untyped_storage()).numpy()

    def write_alias(self, array: Tensor) -> Tensor:
        return array.detach()  # it shares the version counter

    def mark_written(self, array: Tensor) -> None:
        torch.autograd.graph.increment_version(array)


class TorchReceiver(Receiver):
    """The way into torch, whose import ignores the read-only flag."""

    def deliver(self, view: View, place: Place = None) -> Array:
        return self.adapter.wrap(view)

    def locate(self, thing: object) -> tuple[str, Place] | None:
        device = thing.device if isinstance(thing, Tensor) else thing
        return (str(device), None) if isinstance(device, torch.device) else None


class TorchStreams(Streams):
    """torch's streams. Its allocator gives each CUDA graph a pool of its own."""

    pools_per_graph = True

    def current(self, device: Device) -> Stream | None:
        if not _has_cuda():
            return None
        stream = torch.cuda.current_stream(device.index)
        # An external stream's id is its handle, and its owner may destroy it. torch's own last.
        is_own = stream.stream_id != stream.cuda_stream
        return Stream.of(stream.cuda_stream, device, lasting=is_own)


def report() -> str:
    """Its line in `python -m dlhub`."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    remedy = "" if torch.version.cuda else ". For a GPU, install a CUDA build of torch"
    return f"{torch.__version__}; {', '.join(['cpu', *gpus])}{remedy}"


def _allocation_samples() -> list[Tensor]:
    """Tensors with each kind of memory that allocations.h may hold."""

    def make() -> list[Tensor]:
        return [torch.empty(1, device="cpu"), torch.frombuffer(bytearray(4), dtype=torch.uint8)]

    with ThreadPoolExecutor(1) as thread:  # where none of the caller's modes is on
        return thread.submit(make).result()


def _may_be_sent(tensor: Tensor) -> bool:
    """Whether it is likely to be moved into shared memory, which only a probed route survives."""
    is_worker = torch.utils.data.get_worker_info() is not None
    return is_worker and tensor.is_cpu and not tensor.is_shared()


def _has_cuda() -> bool:
    return bool(torch.cuda.is_available())


def _forwards(view: View) -> View:
    """The same memory, with every axis running upwards."""
    strides = tuple(map(abs, view.strides))
    encodings = encode_dtype(view.dtype), encode_device(view.device)
    return _native.describe(byte_span(view)[0], view.shape, strides, *encodings, 0, view)


def _no_stream(device: Device) -> int:
    raise AssertionError("torch's stream can be reached, so it never asks for one")


def _refuse_the_unreadable(tensor: Tensor) -> None:
    keys = torch._C._dispatch_keys(tensor)
    if tensor.is_nested:
        came, remedy = "a nested tensor", "Pad it, or pass its parts from unbind()"
    elif tensor.layout != torch.strided:
        came, remedy = f"one with the layout {tensor.layout}", "Call to_dense()"
    elif tensor.is_quantized:
        came, remedy = "a quantized tensor", "Call dequantize() or int_repr()"
    elif tensor.is_meta:
        came, remedy = "a meta tensor, which has no values", "Make it on a real device"
    elif keys.has(_Key.Python):
        came = f"a {type_name(tensor)}, which computes its values in __torch_dispatch__"
        remedy = "Unwrap it first; a DTensor has full_tensor() and to_local()"
    elif keys.has(_Key.Functionalize) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        came = "one that a transform is tracing, which has no storage of its own"
        remedy = "Use a dlhub kernel inside the transform, or convert outside it"
    elif tensor.dtype not in FROM_TORCH:
        came, remedy = f"one of {tensor.dtype}, which DLPack lacks", "View it as torch.uint8"
    else:
        return
    raise ExchangeError(f"must be a dense tensor with values of its own, got {came}. {remedy}")


def _read_publicly(tensor: Tensor, route: object) -> View:
    """The route that needs no probe. The detached alias pins the storage and the sizes."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if tensor.numel() and needed > (held := tensor.untyped_storage().nbytes()):
        raise ExchangeError(
            f"needs {needed} bytes of storage, got one of {held}: it was freed or shrunk. "
            "Allocate it again first"
        )
    alias = tensor.detach().view(torch.uint8) if tensor.dtype in SHELLS else tensor.detach()
    view = _native.recall(alias, route, _native.from_table(alias))
    if tensor.dtype not in SHELLS:
        return view
    kept = sum(flag for flag in Flag if has_flag(view, flag))
    return redescribe(view, dtype=FROM_TORCH[tensor.dtype], flags=kept | Flag.PADDED)
