"""A kernel call that torch differentiates, transforms or records."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dlhub._arrays.reading import is_traced
from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Gradient, Result
from dlhub._base.errors import ArgumentError, type_name
from dlhub._transforms.gradients import missing_rule, pull_back
from dlhub._transforms.templates import ResultTemplate
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch import _operators
from dlhub.adapters._torch._autograd import (
    Operation,
    refuse_jit_trace,
)
from dlhub.adapters._torch._modes import are_transforms_active, is_recorded
from dlhub.adapters._torch._shortcut import Shortcut
from dlhub.kernels._arguments import Invocation
from dlhub.kernels._kernel import Kernel


def call_traced(kernel: Kernel, invocation: Invocation) -> Result:
    refuse_jit_trace(invocation.core.name)
    traced, arrays = TracedCall.of(kernel, _specialised(invocation), symbolic=(torch.SymInt,))
    tensors = [array for array in arrays if isinstance(array, Tensor)]
    nested = [array for _, array in traced.nested_arrays() if isinstance(array, Tensor)]
    given = tensors + nested
    if invocation.to is not None:
        traced.check_target(invocation.to, framework_named("torch"), str(given[0].device))
    recorded = any(map(is_recorded, given))
    if recorded or (nested and are_transforms_active()):
        traced.check_recordable("a torch graph" if recorded else "torch.func")
    is_transformed = are_transforms_active() or _has_tangents(given)
    is_tracked = is_transformed or (torch.is_grad_enabled() and any(t.requires_grad for t in given))
    written = traced.written
    if is_tracked and (written or traced.kernel.signature is None):
        _check_writes(traced, arrays)
    if len(tensors) < len(arrays):
        arrays = [
            _as_tensor(traced, *each, recorded)
            for each in zip(traced.positions, arrays, strict=True)
        ]
    if written and not is_tracked:
        return traced.rebuild(_operators.record_in_place(traced, arrays))
    if traced.core.shortcut is None and not recorded and Shortcut.suits(traced):
        traced.core.shortcut = Shortcut(traced)
    operation = _KernelOperation(traced, written, recorded)
    # The rule sees the old values of what is updated, and autograd the update.
    inputs = _with_clones(traced, arrays)
    if recorded and not is_transformed and not written:
        outputs = _operators.record(traced, inputs)
    else:
        outputs = list(operation.apply(inputs + nested))
    for position in written:
        index = traced.output_positions.index(position)
        outputs[index] = arrays[traced.positions.index(position)].copy_(outputs[index])
    return operation.rebuild(outputs)


class _KernelOperation(Operation):
    """A kernel call under torch's transforms.

    Its inputs are the traced call's arrays, then the tensors inside containers.
    """

    def __init__(self, traced: TracedCall, written: list[int], recorded: bool) -> None:
        self.name = traced.core.name
        self._traced, self._written, self._recorded = traced, written, recorded
        self._returns = None if traced.returned or traced.results else ResultTemplate(self.name)

    @property
    def has_gradient(self) -> bool:
        return self._traced.core.rule is not None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        traced = self._traced
        arrays = tensors[: len(traced.positions)]
        if self._written:
            arrays = _with_clones(traced, arrays)
        if self._recorded:
            return (_operators.record_in_place if self._written else _operators.record)(
                traced, arrays
            )
        return (self._returns or traced).flatten(traced.run(arrays))

    def rebuild(self, outputs: Sequence[Tensor]) -> Result:
        return (self._returns or self._traced).rebuild(outputs)

    def pull_back(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        count = len(self._traced.positions)
        if not inputs:  # it had no rule when it ran, so nothing was saved
            raise ArgumentError(missing_rule(self._traced))
        if any(wanted[count:]):
            raise ArgumentError(
                f"{self.name}: a defvjp rule gives no gradient to a tensor inside a container, "
                "got one that requires it. Give it a parameter of its own, or detach it"
            )
        found = pull_back(
            self._traced, inputs[:count], outputs, grads, wanted[:count], torch.Tensor
        )
        return found + [None] * (len(wanted) - count)


def _with_clones(traced: TracedCall, arrays: Sequence[Tensor]) -> list[Tensor]:
    """In place of the arrays that are written."""
    written = traced.written
    return [a.clone() if i in written else a for i, a in zip(traced.positions, arrays, strict=True)]


def _specialised(invocation: Invocation) -> Invocation:
    """An operator takes symbolic integers, but the graph is compiled for each float and bool."""
    values = tuple(
        float(value)
        if type(value) is torch.SymFloat
        else bool(value)
        if type(value) is torch.SymBool
        else value
        for value in invocation.values
    )
    return replace(invocation, values=values)


def _has_tangents(tensors: Sequence[Tensor]) -> bool:
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def _check_writes(traced: TracedCall, arrays: Sequence[Tensor]) -> None:
    """Of a call that is differentiated. Only an update that is returned has a rule for it."""
    contract = traced.core.contract
    if contract.signature is None and contract.written is None:
        raise ArgumentError(
            f"{traced.core.name} has no signature, so it may write any tensor that torch is "
            "tracking. Add one: dlhub.kernel(function, 'x: f32[n], out y: f32[n]'), or detach them"
        )
    nested = [position for position, _ in traced.nested_arrays()]
    for position in traced.written + [i for i in nested if i in (contract.written or ())]:
        if position not in contract.returned:
            raise ArgumentError(
                f"{traced.subject(position)} is written in place, which would lose the gradient or "
                "the transform that torch is tracking. Leave an output out, name an inout "
                "parameter in outputs=, or make the call under torch.no_grad()"
            )
        array = arrays[traced.positions.index(position)]
        if isinstance(array, Tensor) and _is_tracked_leaf(array):
            raise ArgumentError(
                f"{traced.subject(position)} is updated in place, got a leaf that requires grad. "
                "Pass its clone(), or make the call under torch.no_grad()"
            )


def _is_tracked_leaf(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return bool(base.is_leaf and base.requires_grad and torch.is_grad_enabled())


def _as_tensor(traced: TracedCall, position: int, array: Tensor, recorded: bool) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if is_traced(array):
        raise ArgumentError(
            f"{traced.subject(position)} must not be traced by its own framework while torch "
            f"tracks the call, got a {type_name(array)}. Detach the tensors, or use one framework"
        )
    if recorded or position in traced.written:
        raise ArgumentError(
            f"{traced.subject(position)} must be a torch tensor, since torch is tracing the call, "
            f"got {type_name(array)}. Convert it first, with dlhub.convert(..., 'torch')"
        )
    return traced.adopt(position, array, framework_named("torch"))
