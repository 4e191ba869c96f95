"""A function that torch can't see into, as a node of autograd and of torch.func."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from dlhub._base.errors import ArgumentError

are_transforms_active = torch._C._are_functorch_transforms_active
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


class Operation(ABC):
    """One call, from tensors to tensors."""

    name: str

    @property
    @abstractmethod
    def has_gradient(self) -> bool:
        """Without one it saves no tensors, and `pull_back` raises."""

    @abstractmethod
    def run(self, tensors: Sequence[Any]) -> list[Any]:
        """The outputs, for tensors that no transform wraps. Autograd is off."""

    @abstractmethod
    def pull_back(
        self, inputs: Sequence[Any], outputs: Sequence[Any], grads: list[Any], wanted: list[bool]
    ) -> list[Any]:
        """A gradient, or None, for each input."""

    def apply(self, tensors: Sequence[Any]) -> Sequence[Any]:
        function = _Transformable if are_transforms_active() else _Eager
        outputs: Sequence[Any] = function.apply(self, *tensors)
        return outputs


def refuse_jit_trace(name: str) -> None:
    if torch.jit.is_tracing():
        raise ArgumentError(
            f"{name} can't be recorded by torch.jit.trace. Use torch.export or torch.compile"
        )


def refuse_forward_mode(name: str) -> None:
    raise ArgumentError(
        f"{name} has no forward-mode derivative. Use reverse mode: backward, torch.func.grad, "
        "vjp or jacrev"
    )


def is_tracing() -> bool:
    """Whether anything but plain autograd is watching this thread's operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
        or are_transforms_active()
    )


def is_differentiable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def prepared(grads: Sequence[Any]) -> list[Any]:
    """As JAX gives them: packed, since kernels take them next, and none for an integer output."""
    return [
        grad.contiguous() if grad is not None and is_differentiable(grad) else None
        for grad in grads
    ]


def _remember(ctx: Any, operation: Operation, inputs: Any, outputs: Any) -> None:
    ctx.operation = operation
    if operation.has_gradient:
        ctx.save_for_backward(*inputs, *outputs)


class _Node(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[1:])
        inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
        return None, *ctx.operation.pull_back(inputs, outputs, prepared(grads), wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        refuse_forward_mode(ctx.operation.name)


class _Eager(_Node):
    """Without `setup_context`, for whose sake torch inspects `forward` on every call."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *tensors: Any) -> tuple[Any, ...]:
        outputs = tuple(operation.run(tensors))
        _remember(ctx, operation, tensors, outputs)
        return outputs


class _Transformable(_Node):
    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> tuple[Any, ...]:
        return tuple(operation.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], operation: Operation, *tensors: Any) -> Any:
        # An empty batch runs on one example of zeros, to learn the outputs' shapes.
        columns = [
            [tensor] * max(info.batch_size, 1)
            if axis is None
            else tensor.unbind(axis) or [tensor.sum(axis, dtype=tensor.dtype)]
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        rows = [operation.apply(example) for example in zip(*columns, strict=True)]
        outputs = tuple(torch.stack(each)[: info.batch_size] for each in zip(*rows, strict=True))
        return outputs, (0,) * len(outputs)
