"""The custom operators that stand for any kernel in a compiled or exported graph."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from dlhub._arrays.registry import adapter_named
from dlhub._base.errors import ArgumentError, ExchangeError, type_name
from dlhub._transforms.gradients import missing_rule, pull_back
from dlhub._transforms.traced_call import PLAIN_TYPES, TracedCall
from dlhub.adapters._torch._autograd import is_differentiable, is_tracing, prepared
from dlhub.adapters._torch._dtypes import FROM_TORCH, TO_TORCH
from dlhub.kernels._arguments import OMITTED, Invocation
from dlhub.kernels._call import Call
from dlhub.kernels._checks import ArrayType
from dlhub.kernels._kernel import KERNELS, Kernel


def record(site: TracedCall, tensors: Sequence[Any]) -> list[Any]:
    """The outputs of a call that writes no tensor that it is given."""
    outputs: list[Any] = _call(*_encode(site), list(tensors))
    return outputs


def record_in_place(site: TracedCall, tensors: Sequence[Any]) -> list[Any]:
    """The outputs of a call that does. The compiler removes the copies that this would imply."""
    types, device = _types(site, tensors), _device(site, tensors)
    arrays = dict(zip(site.positions, tensors, strict=True))
    for position in types.keys() - arrays.keys():
        arrays[position] = _new(torch.zeros, site, position, types[position], device)
    constants = [None if value is OMITTED else value for value in site.constants]
    whole = TracedCall(site.kernel, constants, sorted(arrays), site.copy)
    written = whole.written
    _write(
        *_encode(whole),
        [arrays[i] for i in whole.positions if i not in written],
        [arrays[i] for i in written],
    )
    return [arrays[i] for i in site.output_positions]


def kernel_for(key: str, name: str) -> Kernel:
    if (kernel := KERNELS.get(key)) is None:
        raise ArgumentError(
            f"this graph calls the kernel {name}, which was deleted or belongs to another process. "
            "Keep a reference to the kernel, or compile or export the graph again here"
        )
    return kernel


def _encode(site: TracedCall) -> tuple[str, list[Any]]:
    """A graph holds text, and the integers that may be symbolic."""
    omitted = [i for i, value in enumerate(site.constants) if value is OMITTED]
    symbolic = [i for i, value in enumerate(site.constants) if isinstance(value, torch.SymInt)]
    constants = [None if i in omitted + symbolic else v for i, v in enumerate(site.constants)]
    for position, value in enumerate(constants):
        if type(value) not in PLAIN_TYPES:
            raise ArgumentError(
                f"{site.subject(position)} must be a tensor, a number or a str in a torch graph, "
                f"got {type_name(value)}. Call the kernel outside the compiled function"
            )
    core = site.core
    fields = [core.name, core.key, constants, site.positions, omitted, symbolic, site.copy]
    return json.dumps(fields), [site.constants[position] for position in symbolic]


_parse = functools.lru_cache(maxsize=1024)(json.loads)


def _decode(text: str, integers: Sequence[Any]) -> TracedCall:
    name, key, constants, positions, omitted, symbolic, copy = _parse(text)
    site = TracedCall(kernel_for(key, name), list(constants), positions, copy)
    for position in omitted:
        site.constants[position] = OMITTED
    for position, integer in zip(symbolic, integers, strict=True):
        site.constants[position] = integer
    return site


def _run(site: TracedCall, tensors: Sequence[Any]) -> Any:
    if is_tracing():  # the kernel would take the call for a traced one
        return Call(Invocation(site.core, tuple(site.values(tensors)), copy=site.copy)).run()
    return site.run([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])


def _types(site: TracedCall, tensors: Sequence[Any]) -> dict[int, ArrayType]:
    for position, tensor in zip(site.positions, tensors, strict=True):
        if tensor.dtype not in FROM_TORCH:
            raise ExchangeError(
                f"{site.subject(position)} must have a dtype that DLPack has, got {tensor.dtype}. "
                "View it as torch.uint8"
            )
    given = [ArrayType(FROM_TORCH[tensor.dtype], tuple(tensor.shape)) for tensor in tensors]
    return site.predict(given, lambda _: torch.library.get_ctx().new_dynamic_size())


def _device(site: TracedCall, tensors: Sequence[Any]) -> Any:
    devices = (tensor.device for tensor in tensors if tensor.device.type != "cpu")
    return next(devices, "cpu")


def _new(make: Any, site: TracedCall, position: int, type_: ArrayType, device: Any) -> Any:
    held = site.as_held(type_, adapter_named("torch"))
    on_host = position < len(site.constants) and site.core.contract.parameter(position).on_host
    return make(held.shape, dtype=TO_TORCH[held.dtype], device="cpu" if on_host else device)


@torch.library.custom_op(
    "dlhub::call",
    mutates_args=(),
    schema="(str site, SymInt[] integers, Tensor[] tensors) -> Tensor[]",
)
def _call(text: str, integers: list[int], tensors: list[Any]) -> list[Any]:
    site = _decode(text, integers)
    outputs = site.flatten(_run(site, tensors))
    # A function's own result may be its input or its weights, which a graph would overwrite.
    return [output.clone() for output in outputs] if site.results else outputs


@_call.register_fake
def _(text: str, integers: list[Any], tensors: list[Any]) -> list[Any]:
    site = _decode(text, integers)
    types, device = _types(site, tensors), _device(site, tensors)
    return [_new(torch.empty, site, i, types[i], device) for i in site.output_positions]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    text, integers, tensors = inputs
    ctx.site, ctx.no_integers = _decode(text, integers), None if integers else []
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
    site, wanted = ctx.site, ctx.needs_input_grad[2]
    inputs, outputs = ctx.saved_tensors[: len(wanted)], ctx.saved_tensors[len(wanted) :]
    if site.core.rule is not None:
        gradients = pull_back(site, inputs, outputs, prepared(grads), wanted, torch.Tensor)
    else:
        grads = [grad for grad in grads if grad is not None]
        gradients = [
            _refuse(missing_rule(site), tensor, grads) if is_differentiable(tensor) else None
            for tensor in inputs
        ]
    return None, ctx.no_integers, gradients


_call.register_autograd(_backward, setup_context=_remember)


@torch.library.custom_op(
    "dlhub::write",
    mutates_args=("written",),
    schema="(str site, SymInt[] integers, Tensor[] read, Tensor(a!)[] written) -> ()",
)
def _write(text: str, integers: list[int], read: list[Any], written: list[Any]) -> None:
    site = _decode(text, integers)
    sources, positions = (iter(read), iter(written)), site.written
    _run(site, [next(sources[position in positions]) for position in site.positions])


@torch.library.custom_op(
    "dlhub::refuse", mutates_args=(), schema="(str message, Tensor like, Tensor[] grads) -> Tensor"
)
def _refuse(message: str, like: Any, grads: list[Any]) -> Any:
    """A gradient that raises when it runs: the compiler traces backward whether or not it will."""
    raise ArgumentError(message)


@_refuse.register_fake
def _(message: str, like: Any, grads: list[Any]) -> Any:
    return torch.empty_like(like)
