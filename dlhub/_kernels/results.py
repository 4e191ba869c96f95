"""What a call gives back: the outputs that dlhub allocates, or the function's own result."""

import math
from dataclasses import dataclass

from dlhub._arrays.framework import mark_origin
from dlhub._arrays.layouts import regrouped
from dlhub._arrays.memory import allocate
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import read
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, mark_ready_on
from dlhub._base.aliases import Array, Result
from dlhub._base.devices import Device
from dlhub._base.errors import ExchangeError
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion, deliver
from dlhub._exchange.convert import convert_tree
from dlhub._exchange.report import Step
from dlhub._exchange.targets import Target
from dlhub._exchange.trees import Tree
from dlhub._signatures.binding import ArrayType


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
        framework, dtype = self.target.framework, self.type.dtype
        held_dtype = self.target.held_dtype(dtype)
        if regrouped(self.type.shape, dtype, held_dtype) is None:
            raise ExchangeError(
                f"is {self.type}, which doesn't fill {framework.name}'s {held_dtype}. Pass to='tvm'"
            )
        self._is_as_wanted = held_dtype == dtype
        self._detour = ""
        if (device := self.target.device_for(self.device)) != self.device:
            self._detour = f"it moves from {self.device} to {device}"
        elif dtype.bits < 8 and framework.receiver.padded:
            self._detour = f"{framework.name} needs {dtype} with one element to a byte"

    def step(self) -> Step:
        dtype, name = self.type.dtype, self.target.framework.name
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

    def allocate(self, scope: StreamScope) -> View:
        framework = self.target.framework
        needs = Needs(align=max(self.needs.align, framework.receiver.needs().align))
        return allocate(
            self.type.shape,
            self.type.dtype,
            self.device,
            needs,
            scope,
            framework,
            zeroed=self.zeroed,
        )

    def deliver(self, view: View, scope: StreamScope) -> Array:
        if self._is_as_wanted and not self._detour:
            return deliver(view, self.target, scope, is_fresh=True)
        return Conversion(view, framework_named("dlpack"), self.target, Options(), scope).run(
            self.name
        )


def convert_result(kernel: str, result: Result, target: Target, scope: StreamScope) -> Result:
    """A function's result, with its tensors in the target's framework."""
    if result is None:
        return None
    tvm = framework_named("tvm")
    assert tvm.convention is not None

    def as_made(tensor: Array) -> Array:
        """On CUDA its values are ready on the call's stream, whichever is TVM's current one."""
        view = read(tensor, tvm, scope)
        if not isinstance(view, View) or view.device.type != "cuda":
            return tensor
        mark_origin(view, None)
        mark_ready_on(view, scope.stream(view.device))
        return view

    tree = Tree(f"{kernel}: the result", tvm.convention.unpack_result(result, as_made))
    as_it_lies = target.framework.receiver.takes_results_as_they_lie
    options = Options(contiguous=False, align=1) if as_it_lies else Options()
    return convert_tree(tree, target, options, scope)
