"""The custom operators that stand for any kernel in a compiled or exported graph."""

import functools
import json
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Argument, Context, DeviceLike, Extent, Gradient, Result
from dlhub._base.errors import ArgumentError, ExchangeError, type_name
from dlhub._transforms.gradients import missing_rule, pull_back
from dlhub._transforms.traced_call import PLAIN_TYPES, TracedCall
from dlhub.adapters._torch._autograd import is_differentiable, prepared
from dlhub.adapters._torch._dtypes import FROM_TORCH, TO_TORCH
from dlhub.adapters._torch._modes import is_tracing
from dlhub.kernels._arguments import OMITTED, Invocation
from dlhub.kernels._call import Call
from dlhub.kernels._checks import ArrayType
from dlhub.kernels._kernel import KERNELS, Kernel


def record(traced: TracedCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a call that writes no tensor that it is given."""
    outputs: list[Tensor] = _call(*_encode(traced), list(tensors))
    return outputs


def record_in_place(traced: TracedCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a call that does. The compiler removes the copies that this would imply."""
    types, device = _types(traced, tensors), _device(traced, tensors)
    arrays = dict(zip(traced.positions, tensors, strict=True))
    for position in types.keys() - arrays.keys():
        arrays[position] = _new(torch.zeros, traced, position, types[position], device)
    constants = [None if value is OMITTED else value for value in traced.constants]
    whole = TracedCall(traced.kernel, constants, sorted(arrays), traced.copy)
    written = whole.written
    _write(
        *_encode(whole),
        [arrays[i] for i in whole.positions if i not in written],
        [arrays[i] for i in written],
    )
    return [arrays[i] for i in traced.output_positions]


def kernel_for(key: str, name: str) -> Kernel:
    if (kernel := KERNELS.get(key)) is None:
        raise ArgumentError(
            f"this graph calls the kernel {name}, which was deleted or belongs to another process. "
            "Keep a reference to the kernel, or compile or export the graph again here"
        )
    return kernel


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
    core = traced.core
    fields = [core.name, core.key, constants, traced.positions, omitted, symbolic, traced.copy]
    return json.dumps(fields), [traced.constants[position] for position in symbolic]


_parse = functools.lru_cache(maxsize=1024)(json.loads)


def _decode(text: str, integers: Sequence[Extent]) -> TracedCall:
    name, key, constants, positions, omitted, symbolic, copy = _parse(text)
    traced = TracedCall(kernel_for(key, name), list(constants), positions, copy)
    for position in omitted:
        traced.constants[position] = OMITTED
    for position, integer in zip(symbolic, integers, strict=True):
        traced.constants[position] = integer
    return traced


def _run(traced: TracedCall, tensors: Sequence[Tensor]) -> Result:
    if is_tracing():  # the kernel would take the call for a traced one
        return Call(Invocation(traced.core, tuple(traced.values(tensors)), copy=traced.copy)).run()
    return traced.run([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])


def _types(traced: TracedCall, tensors: Sequence[Tensor]) -> dict[int, ArrayType]:
    for position, tensor in zip(traced.positions, tensors, strict=True):
        if tensor.dtype not in FROM_TORCH:
            raise ExchangeError(
                f"{traced.subject(position)} must have a dtype that DLPack has, got "
                f"{tensor.dtype}. View it as torch.uint8"
            )
    given = [ArrayType(FROM_TORCH[tensor.dtype], tuple(tensor.shape)) for tensor in tensors]
    return traced.predict(given, lambda _: torch.library.get_ctx().new_dynamic_size())


def _device(traced: TracedCall, tensors: Sequence[Tensor]) -> DeviceLike:
    devices = (tensor.device for tensor in tensors if tensor.device.type != "cpu")
    return next(devices, "cpu")


def _new(
    make: Callable[..., Tensor],
    traced: TracedCall,
    position: int,
    type_: ArrayType,
    device: DeviceLike,
) -> Tensor:
    held = traced.as_held(type_, framework_named("torch"))
    on_host = position < len(traced.constants) and traced.core.contract.parameter(position).on_host
    return make(held.shape, dtype=TO_TORCH[held.dtype], device="cpu" if on_host else device)


@torch.library.custom_op(
    "dlhub::call",
    mutates_args=(),
    schema="(str site, SymInt[] integers, Tensor[] tensors) -> Tensor[]",
)
def _call(text: str, integers: list[int], tensors: list[Tensor]) -> list[Tensor]:
    traced = _decode(text, integers)
    outputs = traced.flatten(_run(traced, tensors))
    # A function's own result may be its input or its weights, which a graph would overwrite.
    return [output.clone() for output in outputs] if traced.results else outputs


@_call.register_fake
def _(text: str, integers: list[Extent], tensors: list[Tensor]) -> list[Tensor]:
    traced = _decode(text, integers)
    types, device = _types(traced, tensors), _device(traced, tensors)
    return [_new(torch.empty, traced, i, types[i], device) for i in traced.output_positions]


def _remember(ctx: Context, inputs: tuple[Argument, ...], output: list[Tensor]) -> None:
    text, integers, tensors = inputs
    ctx.traced, ctx.no_integers = _decode(text, integers), None if integers else []
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Context, grads: list[Gradient]) -> tuple[Gradient, ...]:
    traced, wanted = ctx.traced, ctx.needs_input_grad[2]
    inputs, outputs = ctx.saved_tensors[: len(wanted)], ctx.saved_tensors[len(wanted) :]
    if traced.core.rule is not None:
        gradients = pull_back(traced, inputs, outputs, prepared(grads), wanted, Tensor)
    else:
        grads = [grad for grad in grads if grad is not None]
        gradients = [
            _refuse(missing_rule(traced), tensor, grads) if is_differentiable(tensor) else None
            for tensor in inputs
        ]
    return None, ctx.no_integers, gradients


_call.register_autograd(_backward, setup_context=_remember)


@torch.library.custom_op(
    "dlhub::write",
    mutates_args=("written",),
    schema="(str site, SymInt[] integers, Tensor[] read, Tensor(a!)[] written) -> ()",
)
def _write(text: str, integers: list[int], read: list[Tensor], written: list[Tensor]) -> None:
    traced = _decode(text, integers)
    sources, positions = (iter(read), iter(written)), traced.written
    _run(traced, [next(sources[position in positions]) for position in traced.positions])


@torch.library.custom_op(
    "dlhub::refuse", mutates_args=(), schema="(str message, Tensor like, Tensor[] grads) -> Tensor"
)
def _refuse(message: str, like: Tensor, grads: list[Gradient]) -> Tensor:
    """A gradient that raises when it runs: the compiler traces backward whether or not it will."""
    raise ArgumentError(message)


@_refuse.register_fake
def _(message: str, like: Tensor, grads: list[Gradient]) -> Tensor:
    return torch.empty_like(like)
