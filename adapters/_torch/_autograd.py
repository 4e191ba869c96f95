"""A function that torch can't see into, as a node of autograd and of torch.func."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dlhub._base.aliases import Argument, Context, Gradient, Result
from dlhub._base.errors import ArgumentError
from dlhub.adapters._torch._modes import are_transforms_active
from dlhub.adapters._torch._saved import restore, save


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

    def read_by_gradient(
        self, tensors: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Sequence[int] | None:
        """The only inputs that the gradient needs; else None, and it gets the outputs too.

        Then `pull_back` gets None for the rest, and for an output's gradient that is zero.
        `tensors` are the inputs and the outputs, and an index may be that of either.
        """
        return None if self.has_gradient else ()

    def push_forward(self, inputs: Sequence[Tensor], tangents: list[Gradient]) -> list[Gradient]:
        """A tangent, or None, for each output."""
        raise no_forward_mode(self.name)

    def batched(self, tensors: Sequence[Tensor], batched: list[bool]) -> list[Tensor] | None:
        """The outputs where some tensors have a new first axis. None if that takes a loop."""
        return None

    def apply_to_batch(self, tensors: Sequence[Tensor], batched: list[bool]) -> Sequence[Tensor]:
        if (outputs := self.batched(tensors, batched)) is not None:
            return outputs
        size = tensors[batched.index(True)].shape[0]
        # An empty batch runs on one example of zeros, to learn the outputs' shapes.
        columns = [
            (tensor.unbind() or [tensor.sum(0, dtype=tensor.dtype)])
            if is_batched
            else [tensor] * max(size, 1)
            for tensor, is_batched in zip(tensors, batched, strict=True)
        ]
        rows = [self.apply(example) for example in zip(*columns, strict=True)]
        return [torch.stack(each)[:size] for each in zip(*rows, strict=True)]

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        function = _Transformable if are_transforms_active() else _Eager
        outputs: Sequence[Tensor] = function.apply(self, *tensors)  # type: ignore[no-untyped-call]
        return outputs


def refuse_jit_trace(name: str) -> None:
    if torch.jit.is_tracing():
        raise ArgumentError(
            f"{name} can't be recorded by torch.jit.trace. Use torch.export or torch.compile"
        )


def no_forward_mode(name: str, obstacle: str = "") -> ArgumentError:
    return ArgumentError(
        f"{name} has no forward-mode derivative{obstacle}. Use reverse mode: backward, "
        "torch.func.grad, vjp or jacrev"
    )


def is_differentiable(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_tracked_leaf(tensor: Tensor) -> bool:
    """Whether autograd would refuse to have it updated in place."""
    base = tensor if tensor._base is None else tensor._base
    return bool(base.is_leaf and base.requires_grad and torch.is_grad_enabled())


def packed(grad: Tensor) -> Tensor:
    return (grad if grad.layout is torch.strided else grad.to_dense()).contiguous()


def prepared(grads: Sequence[Gradient]) -> list[Gradient]:
    """As JAX gives them: packed, since kernels take them next, and none for an integer output."""
    return [
        packed(grad) if grad is not None and is_differentiable(grad) else None for grad in grads
    ]


def _remember(
    ctx: Context, operation: Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    ctx.operation = operation
    save(ctx, inputs, outputs, operation.read_by_gradient([*inputs, *outputs], _wanted(ctx)))
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*inputs, *outputs)


def _wanted(ctx: Context) -> list[bool]:
    return list(ctx.needs_input_grad[1:])


class _Node(torch.autograd.Function):
    """An `Operation` in autograd's graph: the derivatives, which both kinds share."""

    @staticmethod
    def backward(ctx: Context, *grads: Gradient) -> tuple[Gradient, ...]:
        inputs, outputs = restore(ctx, ctx.operation.name)
        return None, *ctx.operation.pull_back(inputs, outputs, prepared(grads), _wanted(ctx))

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Gradient) -> tuple[Gradient, ...]:
        saved = ctx.saved_tensors
        found = ctx.operation.push_forward(saved[: len(tangents)], prepared(tangents))
        return tuple(
            torch.zeros_like(output) if each is None and is_differentiable(output) else each
            for each, output in zip(found, saved[len(tangents) :], strict=True)
        )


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
        pairs = list(zip(tensors, axes[1:], strict=True))
        outputs = operation.apply_to_batch(
            [tensor.movedim(axis, 0) if axis else tensor for tensor, axis in pairs],
            [axis is not None for _, axis in pairs],
        )
        return tuple(outputs), (0,) * len(outputs)
