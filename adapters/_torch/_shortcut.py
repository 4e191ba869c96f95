"""The call that eager training makes: plain tensors in, new ones out, and a gradient tracked.

It skips the checks of _kernels.py, which cost more than the rest of a small call.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dlhub._base.aliases import Argument, Context, Gradient, Result
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch._autograd import prepared
from dlhub.adapters._torch._gradients import pull_back, read_by_gradient
from dlhub.adapters._torch._modes import is_tracing, is_vectorized
from dlhub.adapters._torch._saved import restore, save
from dlhub.kernels._arguments import OMITTED
from dlhub.kernels._signature import Access, Kind, outputs_of
from dlhub.kernels._values import checked_value

_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_SCALARS = frozenset({bool, int, float, str})
_OPTIONS = ("out", "to", "copy", "stream")


class Shortcut:
    """One kernel's quick way into autograd. It gives None for any other kind of call."""

    def __init__(self, traced: TracedCall) -> None:
        self.traced = replace(traced, copy=None, stream=None)
        self._inputs = [traced.core.contract.parameter(i) for i in traced.input_positions]
        self._types = [_TENSORS if each.kind is Kind.ARRAY else _SCALARS for each in self._inputs]

    @staticmethod
    def suits(traced: TracedCall) -> bool:
        signature = traced.kernel.signature
        if signature is None or not outputs_of(signature):
            return False
        return all(
            value is OMITTED
            if parameter.access is Access.OUT
            else parameter.access is Access.IN
            and parameter.kind in (Kind.ARRAY, Kind.SCALAR, Kind.STR)
            and parameter.name not in _OPTIONS
            and (parameter.kind is Kind.ARRAY) == (position in traced.positions)
            for position, (parameter, value) in enumerate(
                zip(signature, traced.constants, strict=True)
            )
        )

    def __call__(self, args: tuple[Argument, ...], named: dict[str, Argument]) -> Result:
        if not torch.is_grad_enabled() or is_tracing() or forward_ad._current_level >= 0:
            return None
        if named or len(args) != len(self._inputs):
            rest = {each.name: each.default for each in self._inputs[len(args) :]}
            if not rest or not named.keys() <= rest.keys():
                return None
            args += tuple((rest | named).values())
        tensors, scalars, is_tracked = [], [], False
        for types, value in zip(self._types, args, strict=False):
            if type(value) not in types:
                return None
            if types is _TENSORS:
                if is_vectorized(value):
                    return None
                tensors.append(value)
                is_tracked = is_tracked or value.requires_grad
            else:
                scalars.append(value)
        if not is_tracked:
            return None
        return _Tracked.apply((self, args, scalars), *tensors)  # type: ignore[no-untyped-call]

    def traced_for(self, scalars: list[Argument]) -> TracedCall:
        traced, values = self.traced.with_constants(list(self.traced.constants)), iter(scalars)
        for position, parameter in zip(traced.input_positions, self._inputs, strict=True):
            if parameter.kind is not Kind.ARRAY:
                traced.constants[position] = checked_value(
                    traced.core.name, parameter, next(values)
                )
        return traced


class _Tracked(torch.autograd.Function):
    """The autograd node of a `Shortcut` call."""

    @staticmethod
    def forward(
        ctx: Context, call: tuple[Shortcut, Argument, Argument], *tensors: Tensor
    ) -> Result:
        shortcut, args, scalars = call
        result = shortcut.traced.kernel(*args)
        traced = ctx.traced = shortcut.traced_for(scalars) if scalars else shortcut.traced
        outputs = result if type(result) is tuple else (result,)
        ctx.shapes = [tensor.shape for tensor in tensors + outputs]
        save(ctx, tensors, outputs, read_by_gradient(traced, ctx.needs_input_grad[1:]))
        return result

    @staticmethod
    def backward(ctx: Context, *grads: Gradient) -> tuple[Gradient, ...]:
        traced, wanted = ctx.traced, ctx.needs_input_grad[1:]
        inputs, outputs = restore(ctx, traced.core.name)
        return None, *pull_back(traced, inputs, outputs, ctx.shapes, prepared(grads), wanted)
