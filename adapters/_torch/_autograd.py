"""A function that torch can't see into, as a node of autograd and of torch.func."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from dlhub._base.aliases import Argument, Context, Gradient, Result
from dlhub._base.errors import ArgumentError
from dlhub.adapters._torch._modes import are_transforms_active


class Operation(ABC):
    """One call, from tensors to tensors."""

    name: str

    @property
    @abstractmethod
    def has_gradient(self) -> bool:
        """Without one it saves no tensors, and `pull_back` raises."""

    @abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, for tensors that no transform wraps. Autograd is off."""

    @abstractmethod
    def pull_back(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        """A gradient, or None, for each input."""

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        function = _Transformable if are_transforms_active() else _Eager
        outputs: Sequence[Tensor] = function.apply(self, *tensors)  # type: ignore[no-untyped-call]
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


def is_differentiable(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def prepared(grads: Sequence[Gradient]) -> list[Gradient]:
    """As JAX gives them: packed, since kernels take them next, and none for an integer output."""
    return [
        grad.contiguous() if grad is not None and is_differentiable(grad) else None
        for grad in grads
    ]


def _remember(
    ctx: Context, operation: Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    ctx.operation = operation
    if operation.has_gradient:
        ctx.save_for_backward(*inputs, *outputs)


class _Node(torch.autograd.Function):
    """An `Operation` in autograd's graph: the backward pass, which both kinds share."""

    @staticmethod
    def backward(ctx: Context, *grads: Gradient) -> tuple[Gradient, ...]:
        saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[1:])
        inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
        return None, *ctx.operation.pull_back(inputs, outputs, prepared(grads), wanted)

    @staticmethod
    def jvp(ctx: Context, *tangents: Gradient) -> None:
        refuse_forward_mode(ctx.operation.name)


class _Eager(_Node):
    """The node for plain autograd.

    It has no `setup_context`, for whose sake torch inspects `forward` on every call.
    """

    @staticmethod
    def forward(ctx: Context, operation: Operation, *tensors: Tensor) -> tuple[Result, ...]:
        outputs = tuple(operation.run(tensors))
        _remember(ctx, operation, tensors, outputs)
        return outputs


class _Transformable(_Node):
    """The node for torch.func, which needs `setup_context` and a batching rule."""

    @staticmethod
    def forward(operation: Operation, *tensors: Tensor) -> tuple[Result, ...]:
        return tuple(operation.run(tensors))

    @staticmethod
    def setup_context(
        ctx: Context, inputs: tuple[Argument, ...], output: tuple[Tensor, ...]
    ) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(
        info: Context, axes: tuple[int | None, ...], operation: Operation, *tensors: Tensor
    ) -> Result:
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
