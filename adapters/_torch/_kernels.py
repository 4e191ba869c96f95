"""A kernel call that torch differentiates, transforms or records."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dlhub._arrays.reading import is_traced
from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Gradient, Result
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError, type_name
from dlhub._kernels.arguments import Invocation, arrays_in
from dlhub._kernels.contract import Use
from dlhub._kernels.derivations import NotDerivableError
from dlhub._kernels.kernel import Kernel, planned
from dlhub._transforms import derived
from dlhub._transforms.gradients import check_outputs_are_constant
from dlhub._transforms.templates import ResultTemplate
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch import _operators
from dlhub.adapters._torch._autograd import (
    Operation,
    is_tracked_leaf,
    no_forward_mode,
    refuse_jit_trace,
)
from dlhub.adapters._torch._batching import apply_transformed, apply_vectorized
from dlhub.adapters._torch._captures import current_captures, stepping_out
from dlhub.adapters._torch._dtypes import TO_TORCH
from dlhub.adapters._torch._gradients import pull_back, read_by_gradient, with_clones
from dlhub.adapters._torch._holders import is_dtensor
from dlhub.adapters._torch._modes import are_transforms_active, is_recorded, is_vectorized
from dlhub.adapters._torch._numbers import with_tensors_for_numbers
from dlhub.adapters._torch._shortcut import Shortcut


def call_traced(kernel: Kernel, invocation: Invocation) -> Result:
    if current_captures() is None:
        return _call_traced(kernel, invocation)
    values, contract = invocation.values, invocation.core.contract
    written = [value for i, value in enumerate(values) if contract.use(i) is not Use.READ]
    with stepping_out(values, written):
        if any(is_traced(array) for array, _ in arrays_in(invocation)):
            return call_traced(kernel, invocation)
        return planned(kernel, invocation).run()


def _call_traced(kernel: Kernel, invocation: Invocation) -> Result:
    refuse_jit_trace(invocation.core.name)
    invocation = with_tensors_for_numbers(invocation)
    traced, arrays = TracedCall.of(kernel, invocation, symbolic=(torch.SymInt,))
    tensors = [array for array in arrays if isinstance(array, Tensor)]
    nested = [array for _, array in traced.nested_arrays() if isinstance(array, Tensor)]
    given = tensors + nested
    if invocation.to is not None:
        traced.check_target(invocation.to, framework_named("torch"), str(given[0].device))
    # A mode that records operators sees the call on each shard, and not the one on DTensors.
    is_sharded = any(map(is_dtensor, given))
    recorded = not is_sharded and any(map(is_recorded, given))
    if recorded or (nested and are_transforms_active()):
        traced.check_recordable("a torch graph" if recorded else "torch.func")
    vectorized = any(map(is_vectorized, tensors))
    is_transformed = vectorized or are_transforms_active() or _has_tangents(given)
    is_tracked = is_transformed or (torch.is_grad_enabled() and any(t.requires_grad for t in given))
    if is_sharded and not is_tracked:
        return planned(kernel, invocation).run()
    written = traced.written
    if is_tracked and (written or traced.kernel.signature is None):
        _check_writes(traced, arrays)
    if len(tensors) < len(arrays) or traced.scalars:
        arrays = [
            _as_tensor(traced, *each, recorded)
            for each in zip(traced.positions, arrays, strict=True)
        ]
    if traced.core.shortcut is None and not recorded and Shortcut.suits(traced):
        traced.core.shortcut = Shortcut(traced)
    operation = _KernelOperation(traced, written, recorded)
    # The gradient sees the old values of what is updated, and autograd the update.
    inputs = with_clones(traced, arrays) if is_tracked else arrays
    if vectorized:
        outputs = apply_vectorized(operation, inputs + nested)
    elif is_transformed and not recorded:
        outputs = list(apply_transformed(operation, inputs + nested))
    elif is_transformed or (is_tracked and not recorded):
        outputs = list(operation.apply(inputs + nested))
    else:
        outputs = _operators.record(traced, inputs)
    results = dict(zip(traced.result_positions, outputs, strict=False)) if written else {}
    for position in written:
        results[position] = arrays[traced.positions.index(position)].copy_(results[position])
    return operation.rebuild([results[i] for i in traced.output_positions] if written else outputs)


class _KernelOperation(Operation):
    """A kernel call under torch's transforms.

    Its inputs are the traced call's arrays, then the tensors inside containers.
    """

    def __init__(self, traced: TracedCall, written: list[int], recorded: bool) -> None:
        self.name = traced.core.name
        self._traced, self._written, self._recorded = traced, written, recorded
        is_declared = recorded or traced.returned or traced.results
        self._returns = None if is_declared else ResultTemplate(self.name)
        self._shapes: derived.Shapes = ()

    @property
    def has_gradient(self) -> bool:
        return self._traced.core.rule is not None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        traced = self._traced
        arrays = tensors[: len(traced.positions)]
        if self._recorded:
            return _operators.record(traced, arrays)
        if self._written:
            arrays = with_clones(traced, arrays)
        return (self._returns or traced).flatten(traced.run(arrays))

    def rebuild(self, outputs: Sequence[Tensor]) -> Result:
        return (self._returns or self._traced).rebuild(outputs)

    def read_by_gradient(
        self, tensors: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Sequence[int] | None:
        self._shapes = [tensor.shape for tensor in tensors]
        return read_by_gradient(self._traced, wanted[: len(self._traced.positions)])

    def pull_back(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        traced, count = self._traced, len(self._traced.positions)
        if outputs and any(wanted[count:]):
            raise ArgumentError(
                f"{self.name}: a defvjp rule gives no gradient to a tensor inside a container, "
                "got one that requires it. Give it a parameter of its own, or detach it"
            )
        found = pull_back(traced, inputs[:count], outputs, self._shapes, grads, wanted[:count])
        return found + [None] * (len(wanted) - count)

    def push_forward(self, inputs: Sequence[Tensor], tangents: list[Gradient]) -> list[Gradient]:
        check_outputs_are_constant(self._traced, [each is not None for each in tangents])
        try:
            return derived.push_forward(self._traced, inputs, self._shapes, tangents)
        except NotDerivableError as error:
            raise no_forward_mode(self.name, error.clause) from None

    def batched(self, tensors: Sequence[Tensor], batched: list[bool]) -> list[Tensor] | None:
        traced = self._traced
        if self._returns or traced.results or len(tensors) > len(traced.positions):
            return None
        shapes = [t.shape[is_batched:] for t, is_batched in zip(tensors, batched, strict=True)]
        types = _operators.predict(traced, tensors, shapes)  # a mismatch is told for one example
        example = [types[i].shape for i in traced.positions + traced.output_positions]
        return derived.run_batched(traced, tensors, example, batched)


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
        if not contract.is_replaceable(position):
            raise ArgumentError(
                f"{traced.subject(position)} is written in place, which would lose the gradient or "
                "the transform that torch is tracking. Leave an output out, name an inout "
                "parameter in outputs=, or make the call under torch.no_grad()"
            )
        array = arrays[traced.positions.index(position)]
        if isinstance(array, Tensor) and is_tracked_leaf(array):
            raise ArgumentError(
                f"{traced.subject(position)} is updated in place, got a leaf that requires grad. "
                "Pass its clone(), or make the call under torch.no_grad()"
            )


def _as_tensor(traced: TracedCall, position: int, array: Tensor, recorded: bool) -> Tensor:
    if isinstance(array, Tensor):
        dtype = traced.core.contract.parameter(position).dtype
        return array.to(TO_TORCH[DType(dtype)]) if position in traced.scalars else array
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
