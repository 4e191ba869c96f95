"""The call that eager training makes: plain tensors in, new ones out, and a gradient tracked.

It skips the checks of _kernels.py, which cost more than the rest of a small call.
"""

from dataclasses import replace
from typing import Any

import torch

from dlhub._base.errors import ArgumentError
from dlhub._transforms.gradients import missing_rule, pull_back
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch._autograd import is_tracing, prepared, refuse_forward_mode
from dlhub.kernels._arguments import OMITTED
from dlhub.kernels._signature import Access, Kind, outputs_of
from dlhub.kernels._values import checked_value

_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_SCALARS = frozenset({bool, int, float, str})
_OPTIONS = ("out", "to", "copy", "stream")


class Shortcut:
    """One kernel's. It gives None for any other kind of call."""

    def __init__(self, site: TracedCall) -> None:
        self.site = replace(site, copy=None, stream=None)
        self._inputs = [site.core.contract.parameter(i) for i in site.input_positions]
        self._types = [_TENSORS if each.kind is Kind.ARRAY else _SCALARS for each in self._inputs]

    @staticmethod
    def suits(site: TracedCall) -> bool:
        signature = site.kernel.signature
        if signature is None or not outputs_of(signature):
            return False
        return all(
            value is OMITTED
            if parameter.access is Access.OUT
            else parameter.access is Access.IN
            and parameter.kind in (Kind.ARRAY, Kind.SCALAR, Kind.STR)
            and parameter.name not in _OPTIONS
            and (parameter.kind is not Kind.ARRAY or position in site.positions)
            for position, (parameter, value) in enumerate(
                zip(signature, site.constants, strict=True)
            )
        )

    def __call__(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or is_tracing():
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
                tensors.append(value)
                is_tracked = is_tracked or value.requires_grad
            else:
                scalars.append(value)
        return _Tracked.apply((self, args, scalars), *tensors) if is_tracked else None

    def site_for(self, scalars: list[Any]) -> TracedCall:
        site, values = self.site.with_constants(list(self.site.constants)), iter(scalars)
        for position, parameter in zip(site.input_positions, self._inputs, strict=True):
            if parameter.kind is not Kind.ARRAY:
                site.constants[position] = checked_value(site.core.name, parameter, next(values))
        return site


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Shortcut, Any, Any], *tensors: Any) -> Any:
        shortcut, args, scalars = call
        result = shortcut.site.kernel(*args)
        site = ctx.site = shortcut.site_for(scalars) if scalars else shortcut.site
        if site.core.rule is not None:
            ctx.save_for_backward(*tensors, *(result if type(result) is tuple else (result,)))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if not (saved := ctx.saved_tensors):
            raise ArgumentError(missing_rule(ctx.site))
        wanted = ctx.needs_input_grad[1:]
        inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
        return None, *pull_back(ctx.site, inputs, outputs, prepared(grads), wanted, torch.Tensor)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        refuse_forward_mode(ctx.site.core.name)
