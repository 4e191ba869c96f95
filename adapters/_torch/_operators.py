"""The custom operators that stand for any kernel in a compiled or exported graph."""

import functools
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Argument, Context, DeviceLike, Extent, Gradient, Result
from dlhub._base.errors import ArgumentError, ExchangeError, type_name
from dlhub._kernels.arguments import OMITTED, Invocation
from dlhub._kernels.call import Call
from dlhub._kernels.labels import reference_to
from dlhub._signatures.binding import ArrayType
from dlhub._transforms.derived import Shapes, obstacle_to_gradient
from dlhub._transforms.references import find_kernel, has_recorded_rule
from dlhub._transforms.traced_call import PLAIN_TYPES, TracedCall
from dlhub.adapters._torch._autograd import prepared
from dlhub.adapters._torch._dtypes import FROM_TORCH, TO_TORCH
from dlhub.adapters._torch._gradients import pull_back, read_by_gradient, with_clones
from dlhub.adapters._torch._modes import is_tracing
from dlhub.adapters._torch._saved import restore, save


def record(traced: TracedCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The arrays at the call's `result_positions`. It changes none of those that it is given.

    Inductor hands an operator that does the wrong elements of a slice's clone.
    """
    outputs: list[Tensor] = _call(*_encode(traced), list(tensors))
    return outputs


def _encode(traced: TracedCall) -> tuple[str, list[Extent]]:
    """A graph holds text, and the integers that may be symbolic."""
    omitted = [i for i, value in enumerate(traced.constants) if value is OMITTED]
    symbolic = [i for i, value in enumerate(traced.constants) if isinstance(value, torch.SymInt)]
    constants = [None if i in omitted + symbolic else v for i, v in enumerate(traced.constants)]
    for position, value in enumerate(constants):
        if type(value) not in PLAIN_TYPES:
            raise ArgumentError(
                f"{traced.subject(position)} must be a tensor, a number or a str in a torch graph, "
                f"got {type_name(value)}. Call the kernel outside the compiled function"
            )
    fields = [
        reference_to(traced.core),
        constants,
        traced.positions,
        omitted,
        symbolic,
        traced.copy,
    ]
    return json.dumps(fields), [traced.constants[position] for position in symbolic]


_parse = functools.lru_cache(maxsize=1024)(json.loads)


def decode(text: str, integers: Sequence[Extent]) -> TracedCall:
    reference, constants, positions, omitted, symbolic, copy = _parse(text)
    traced = TracedCall(find_kernel(reference), list(constants), positions, copy)
    for position in omitted:
        traced.constants[position] = OMITTED
    for position, integer in zip(symbolic, integers, strict=True):
        traced.constants[position] = integer
    return traced


def _run(traced: TracedCall, tensors: Sequence[Tensor]) -> Result:
    if is_tracing():  # the kernel would take the call for a traced one
        return Call(
            Invocation(traced.core, tuple(traced.plain_values(tensors)), copy=traced.copy)
        ).run()
    return traced.run([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])


def predict(traced: TracedCall, tensors: Sequence[Tensor], shapes: Shapes) -> dict[int, ArrayType]:
    """The type of every array, for a call with those dtypes and those shapes."""
    for position, tensor in zip(traced.positions, tensors, strict=True):
        if tensor.dtype not in FROM_TORCH:
            raise ExchangeError(
                f"{traced.subject(position)} must have a dtype that DLPack has, got "
                f"{tensor.dtype}. View it as torch.uint8"
            )
    given = [ArrayType(FROM_TORCH[t.dtype], tuple(s)) for t, s in zip(tensors, shapes, strict=True)]
    return traced.predict(given, lambda _: torch.library.get_ctx().new_dynamic_size())


def _device(traced: TracedCall, tensors: Sequence[Tensor]) -> DeviceLike:
    devices = (tensor.device for tensor in tensors if tensor.device.type != "cpu")
    return next(devices, "cpu")


def _new(
    traced: TracedCall,
    position: int,
    type_: ArrayType,
    device: DeviceLike,
) -> Tensor:
    held = traced.as_held(type_, framework_named("torch"))
    on_host = position < len(traced.constants) and traced.core.contract.parameter(position).on_host
    return torch.empty(held.shape, dtype=TO_TORCH[held.dtype], device="cpu" if on_host else device)


@torch.library.custom_op(
    "dlhub::call",
    mutates_args=(),
    schema="(str site, SymInt[] integers, Tensor[] tensors) -> Tensor[]",
)
def _call(text: str, integers: list[int], tensors: list[Tensor]) -> list[Tensor]:
    traced = decode(text, integers)
    tensors = with_clones(traced, tensors) if traced.written else tensors
    outputs = traced.flatten(_run(traced, tensors))
    outputs = outputs if traced.output_positions else []
    updated = traced.result_positions[len(outputs) :]
    outputs += [tensors[traced.positions.index(position)] for position in updated]
    # A function's own result may be its input or its weights, which a graph would overwrite.
    return [output.clone() for output in outputs] if traced.results else outputs


@_call.register_fake
def _(text: str, integers: list[Extent], tensors: list[Tensor]) -> list[Tensor]:
    traced = decode(text, integers)
    types, device = predict(traced, tensors, [t.shape for t in tensors]), _device(traced, tensors)
    return [_new(traced, i, types[i], device) for i in traced.result_positions]


def _remember(ctx: Context, inputs: tuple[Argument, ...], output: list[Tensor]) -> None:
    text, integers, tensors = inputs
    ctx.traced, ctx.no_integers = decode(text, integers), None if integers else []
    ctx.types = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (*tensors, *output)]
    wanted = [tensor.requires_grad for tensor in tensors]
    ctx.obstacle = _changed_rule(ctx.traced, text)
    save(ctx, tensors, output, () if ctx.obstacle else read_by_gradient(ctx.traced, wanted))


def _changed_rule(traced: TracedCall, text: str) -> str:
    """The refusal of a gradient that would not be the one of the kernel that was recorded."""
    if has_recorded_rule(traced.kernel, _parse(text)[0]):
        return ""
    return (
        f"{traced.core.name} must have the gradient rule that it had when this graph was recorded, "
        f"got {'none' if traced.core.rule is None else 'another'}. Make it as it was then, with "
        "the same values in the rule's closure and globals, or export the program again"
    )


def _backward(ctx: Context, grads: list[Gradient]) -> tuple[Gradient, ...]:
    traced, wanted = ctx.traced, ctx.needs_input_grad[2]
    inputs, outputs = restore(ctx, traced.core.name)
    message = ctx.obstacle or ("" if outputs else obstacle_to_gradient(traced, wanted))
    if not message:
        shapes = [shape for shape, _, _ in ctx.types]
        gradients = pull_back(traced, inputs, outputs, shapes, prepared(grads), wanted)
    else:
        grads = [grad for grad in grads if grad is not None]
        gradients = [
            _refuse(message, torch.empty(shape, dtype=dtype, device=device), grads)
            if each
            else None
            for each, (shape, dtype, device) in zip(wanted, ctx.types, strict=False)
        ]
    return None, ctx.no_integers, gradients


_call.register_autograd(_backward, setup_context=_remember)
CALL = torch.ops.dlhub.call.default


@torch.library.custom_op(
    "dlhub::refuse", mutates_args=(), schema="(str message, Tensor like, Tensor[] grads) -> Tensor"
)
def _refuse(message: str, like: Tensor, grads: list[Gradient]) -> Tensor:
    """A gradient that raises when it runs: the compiler traces backward whether or not it will."""
    raise ArgumentError(message)


@_refuse.register_fake
def _(message: str, like: Tensor, grads: list[Gradient]) -> Tensor:
    return torch.empty_like(like)
