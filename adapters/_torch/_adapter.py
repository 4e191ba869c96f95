"""Reading and making torch tensors."""

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from dlhub import _native
from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import redescribe
from dlhub._arrays.needs import Flag
from dlhub._arrays.view import View
from dlhub._base.devices import Device, encode_device
from dlhub._base.dtypes import DType, encode_dtype
from dlhub._base.errors import ExchangeError, type_name
from dlhub._cuda.streams import Stream
from dlhub.adapters._torch._dtypes import FROM_TORCH, SHELLS, TO_TORCH
from dlhub.adapters._torch._probe import Probe

if TYPE_CHECKING:
    from dlhub.kernels._arguments import Invocation

_Key = torch._C.DispatchKey


class TorchAdapter(Adapter):
    name = "torch"
    devices = ("cpu", "cuda", "rocm", "metal", "oneapi")
    layout = "forward"
    _pools_per_graph = True

    def __init__(self, probe: Probe | None) -> None:
        self._is_probed = probe is not None
        self._route = _native.torch_route(
            torch.Tensor, torch._C.TensorBase.untyped_storage, vars(forward_ad), SHELLS, probe
        )

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def view(self, array: Any, stream: StreamSource) -> View:
        return _native.read(array, self._route) or _read_publicly(array)

    def wrap(self, view: View) -> Any:
        if view.device.type == "cuda" and not torch.cuda.is_available():
            raise ExchangeError(
                f"is on {view.device}, and this torch has no CUDA. Install a CUDA build of torch, "
                "or pass device='cpu'"
            )
        return _native.wrap(self._route, view)

    def supports(self, dtype: DType) -> bool:
        return dtype in TO_TORCH

    def current_stream(self, device: Device) -> Any:
        return torch.cuda.current_stream(device.index).cuda_stream if _has_cuda() else None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Any:
        return (
            torch.empty(shape, dtype=TO_TORCH[dtype], device=str(device)) if _has_cuda() else None
        )

    def copy(self, destination: View, source: View) -> None:
        # torch has no negative strides, so an axis that runs the other way is flipped.
        pairs = enumerate(zip(destination.strides, source.strides, strict=True))
        opposed = [axis for axis, (to, of) in pairs if (to < 0) != (of < 0)]
        values = self.wrap(_forwards(source))
        self.wrap(_forwards(destination)).copy_(values.flip(opposed) if opposed else values)

    def _stream(self, device: Device) -> Stream | None:
        if not _has_cuda():
            return None
        stream = torch.cuda.current_stream(device.index)
        # An external stream's id is its handle, and its owner may destroy it. torch's own last.
        is_own = stream.stream_id != stream.cuda_stream
        return Stream.of(stream.cuda_stream, device, lasting=is_own)

    def _report(self) -> str:
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        remedy = "" if torch.version.cuda else ". For a GPU, install a CUDA build of torch"
        return f"{torch.__version__}; {', '.join(['cpu', *gpus])}{remedy}"

    def _read(self, array: Any, stream: StreamSource) -> View | CopyOnlyArray:
        if view := _native.read(array, self._route):
            return view
        _refuse_the_unreadable(array)
        if array._is_zerotensor():
            reason = Reason("it is a zero tensor, which has no memory", "clone it once")
            return self._indirect(array, reason, None)
        if not array.is_conj() and not array.is_neg():
            return _read_publicly(array)
        raw = array.detach()
        raw = raw.conj() if raw.is_conj() else raw
        raw = raw._neg_view() if raw.is_neg() else raw
        how = "conjugated" if array.is_conj() else "negated"
        reason = Reason(f"torch has {how} it lazily", "call resolve_conj().resolve_neg() once")
        return self._indirect(array, reason, self.view(raw, stream))

    def _indirect(self, array: Any, reason: Reason, footprint: View | None) -> CopyOnlyArray:
        values = array.detach()

        def fetch() -> View:
            copy = torch.zeros(values.shape, dtype=values.dtype, device=values.device)
            view = self.view(copy if footprint is None else copy.copy_(values), _no_stream)
            view._adapter = self
            return view

        def store(view: View) -> None:
            with torch.inference_mode(values.is_inference()):
                values.copy_(self.wrap(view))

        writable = footprint is not None and not footprint.readonly
        return CopyOnlyArray(
            tuple(array.shape),
            FROM_TORCH[array.dtype],
            Device(str(array.device)),
            self.name,
            reason,
            fetch,
            store if writable else None,
            footprint,
        )

    def _deliver(self, view: View, place: Any = None) -> Any:
        return self.wrap(view)

    def _locate(self, thing: Any) -> tuple[str, Any] | None:
        device = thing.device if isinstance(thing, torch.Tensor) else thing
        return (str(device), None) if isinstance(device, torch.device) else None

    def _pin(self, array: Any) -> None:
        if self._is_probed:
            _native.pin(array, self._route)
        elif array.is_cpu:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.untyped_storage()).numpy()

    def _witness(self, array: Any) -> Any:
        return array.detach()  # it shares the version counter

    def _mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def _is_traced(self, array: Any) -> bool:
        return (
            (array.requires_grad and torch.is_grad_enabled())
            or torch.jit.is_tracing()
            or torch._C._are_functorch_transforms_active()
            or is_recorded(array)
            or forward_ad.unpack_dual(array).tangent is not None
        )

    def _call_traced(self, kernel: Any, invocation: "Invocation") -> Any:
        from dlhub.adapters._torch import _kernels

        return _kernels.call_traced(kernel, invocation)

    def _bridge_traced(self, function: Any, arrays: list[Any]) -> list[Any]:
        from dlhub.adapters._torch import _bridge

        return _bridge.call_foreign(function, arrays)

    def _differentiate(self, function: Any, arrays: list[Any], wanted: list[bool]) -> Any:
        from dlhub.adapters._torch import _bridge

        return _bridge.differentiate(function, arrays, wanted)

    def _recording(self, arrays: list[Any]) -> Any:
        from dlhub.adapters._torch import _bridge

        return _bridge.recording(arrays)

    def _replaying(self, function: Any, arrays: list[Any], state: list[Any]) -> Any:
        from dlhub.adapters._torch import _bridge

        return _bridge.replaying(function, arrays, state)


def is_recorded(tensor: Any) -> bool:
    """Whether a tracer such as torch.export must see the call as an operator."""
    keys = torch._C._dispatch_keys(tensor)
    return (
        bool(torch._C._len_torch_dispatch_stack())
        or torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
        or keys.has(_Key.Functionalize)
    )


def _has_cuda() -> bool:
    return bool(torch.cuda.is_available())


def _forwards(view: View) -> View:
    """The same memory, with every axis running upwards."""
    strides = tuple(map(abs, view.strides))
    encodings = encode_dtype(view.dtype), encode_device(view.device)
    return _native.describe(view._span[0], view.shape, strides, *encodings, 0, view)


def _no_stream(device: Device) -> int:
    raise AssertionError("torch's stream can be reached, so it never asks for one")


def _refuse_the_unreadable(tensor: Any) -> None:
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


def _read_publicly(tensor: Any) -> View:
    """The route that needs no probe. The detached alias pins the storage and the sizes."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if tensor.numel() and needed > (held := tensor.untyped_storage().nbytes()):
        raise ExchangeError(
            f"needs {needed} bytes of storage, got one of {held}: it was freed or shrunk. "
            "Allocate it again first"
        )
    if tensor.dtype not in SHELLS:
        return _native.from_table(tensor.detach())
    view = _native.from_table(tensor.detach().view(torch.uint8))
    return redescribe(view, dtype=FROM_TORCH[tensor.dtype], flags=Flag.PADDED)
