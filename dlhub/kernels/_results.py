"""What a call gives back: the outputs that dlhub allocates, or the function's own result."""

import math
from dataclasses import dataclass
from typing import Any

from dlhub._arrays.layouts import regrouped
from dlhub._arrays.memory import allocate
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import read
from dlhub._arrays.registry import adapter_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.devices import Device
from dlhub._base.errors import ExchangeError
from dlhub._base.ffi import ffi
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion, deliver
from dlhub._exchange.convert import convert_tree
from dlhub._exchange.report import Step
from dlhub._exchange.targets import Target
from dlhub._exchange.trees import Tree
from dlhub.kernels._checks import ArrayType


@dataclass
class Output:
    """An output that the caller left out. Its refusals are worded to follow its name."""

    name: str
    type: ArrayType
    device: Device
    needs: Needs
    target: Target
    zeroed: bool

    def __post_init__(self) -> None:
        adapter, dtype = self.target.adapter, self.type.dtype
        carrier = self.target.carrier(dtype)
        if regrouped(self.type.shape, dtype, carrier) is None:
            raise ExchangeError(
                f"is {self.type}, which doesn't fill {adapter.name}'s {carrier}. Pass to='tvm'"
            )
        self._is_as_wanted = carrier == dtype
        self._detour = ""
        if (device := self.target.device_for(self.device)) != self.device:
            self._detour = f"it moves from {self.device} to {device}"
        elif dtype.bits < 8 and adapter._padded:
            self._detour = f"{adapter.name} needs {dtype} with one element to a byte"

    def step(self) -> Step:
        dtype, name = self.type.dtype, self.target.adapter.name
        nbytes = (math.prod(self.type.shape) * dtype.bits * dtype.lanes + 7) // 8
        return Step(
            self.name,
            f"{self.type} kernel {self.device}",
            f"{name} {self.target.device_for(self.device)}",
            bool(self._detour),
            nbytes if self._detour else 0,
            self._detour or f"it is allocated for {name}",
            "pass to='tvm'" if self._detour else "",
        )

    def allocate(self, work: StreamScope) -> View:
        adapter = self.target.adapter
        needs = Needs(align=max(self.needs.align, adapter._needs().align))
        return allocate(
            self.type.shape, self.type.dtype, self.device, needs, work, adapter, zeroed=self.zeroed
        )

    def deliver(self, view: View, work: StreamScope) -> Any:
        if self._is_as_wanted and not self._detour:
            return deliver(view, self.target, work, is_fresh=True)
        return Conversion(view, adapter_named("dlpack"), self.target, Options(), work).run()


def convert_result(kernel: str, result: Any, target: Target, work: StreamScope) -> Any:
    """A function's result, with its tensors in the target's framework."""
    if result is None:
        return None
    # A TVM tensor is handed on as it lies; the other frameworks get what they need.
    options = Options(contiguous=False, align=1) if target.adapter.name == "tvm" else Options()
    return convert_tree(
        Tree(f"{kernel}: the result", _unpacked(result, work)), target, options, work
    )


def _unpacked(value: Any, work: StreamScope) -> Any:
    """TVM's containers become Python's if they hold tensors; other objects stay opaque."""
    tvm_ffi = ffi()
    if isinstance(value, tvm_ffi.core.Tensor):
        view = read(value, adapter_named("tvm"), work)
        if isinstance(view, View) and view.device.type == "cuda":
            view._adapter, view._stream = None, work.stream(view.device)
            return view
    elif isinstance(value, tvm_ffi.Array | tvm_ffi.List) and _holds_tensors(value):
        return tuple(_unpacked(item, work) for item in value)
    elif isinstance(value, tvm_ffi.Map | tvm_ffi.Dict) and _holds_tensors(value):
        return {key: _unpacked(item, work) for key, item in value.items()}
    return value


def _holds_tensors(value: Any) -> bool:
    tvm_ffi = ffi()
    if isinstance(value, tvm_ffi.Map | tvm_ffi.Dict):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, tvm_ffi.Array | tvm_ffi.List):
        return any(map(_holds_tensors, value))
    return isinstance(value, tvm_ffi.core.Tensor)
