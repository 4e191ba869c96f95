"""A torch module as a pure JAX function."""

import copy
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dlhub._base.aliases import Argument, Array, Nested, Result
from dlhub._base.errors import ArgumentError, suggestion, type_name
from dlhub._exchange.containers import open_container
from dlhub._exchange.convert import convert
from dlhub._exchange.trees import Tree
from dlhub._transforms.bridge import bridge
from dlhub.adapters._torch._captures import current_captures
from dlhub.adapters._torch._generators import (
    generator_states,
    keeping_generators,
    seed_generators,
    to_bytes,
)

Arrays = dict[str, jax.Array]
_CPU = torch.device("cpu")


def as_jax_function(module: torch.nn.Module) -> tuple["TorchApply", Arrays, Arrays]:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ArgumentError(
            f"module must be a torch.nn.Module that isn't scripted, got {type_name(module)}. "
            "For any other torch function, use dlhub.bridge(function, 'torch')"
        )
    params, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    for name, tensor in (params | buffers).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ArgumentError(f"module: {name} has no shape yet. Call the module once first")
    # A buffer's counts and indices are int64. Each is checked as it is narrowed.
    state = {
        name: convert({name: buffer}, "jax", copy=True, narrow=buffer.dtype == torch.int64)[name]
        for name, buffer in buffers.items()
    }
    return TorchApply(_skeleton(module), module), convert(params, "jax", copy=True), state


class TorchApply:
    """`y, state = apply(params, state, *args, key=None, **kwargs)`, for a module's skeleton."""

    def __init__(self, skeleton: torch.nn.Module, original: torch.nn.Module | None = None) -> None:
        self.__name__, self._skeleton = type(skeleton).__name__, skeleton
        self._params: dict[str, Tensor] = dict(skeleton.named_parameters())
        self._buffers = dict(skeleton.named_buffers())
        self._originals = WeakIdKeyDictionary()
        for name, parameter in original.named_parameters() if original is not None else ():
            self._originals[parameter] = name
        run = functools.partial(self._run)
        vars(run)["__name__"] = self.__name__
        self._bridged = bridge(run, "torch", copy=True, narrow=True)

    def __call__(
        self,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        /,
        *args: Argument,
        key: Array = None,
        **kwargs: Argument,
    ) -> tuple[Result, Arrays]:
        params = self._checked("params", params, self._params)
        state = self._checked("state", state, self._buffers)
        seed = None if key is None else self._seed(key)
        widens = not jax.enable_x64.value
        result, state = self._bridged(params, state, seed, args, kwargs, widens)
        return result, jax.lax.stop_gradient(state)

    def _checked(self, what: str, given: Mapping[str, Array], own: dict[str, Tensor]) -> Arrays:
        """`given` as JAX's arrays, in the module's order."""
        remedy = f"Pass the {what} that jax_function gave, or their updates"
        subject = f"{self.__name__}: {what}"
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{subject} must be a dict, got {type_name(given)}. {remedy}")
        for name in given.keys() - own.keys():
            raise ArgumentError(
                f"{subject} has {name!r}, which the module lacks.{suggestion(str(name), own)} "
                + remedy
            )
        for name, tensor in own.items():
            if (shape := getattr(given.get(name), "shape", None)) != tensor.shape:
                raise ArgumentError(
                    f"{subject}[{name!r}] must be an array of the shape {tuple(tensor.shape)}, got "
                    f"{type_name(given.get(name)) if shape is None else tuple(shape)}. {remedy}"
                )
        return {
            name: given[name] if isinstance(given[name], jax.Array) else jnp.asarray(given[name])
            for name in own
        }

    def _seed(self, key: Array) -> jax.Array:
        try:
            return jax.random.bits(key, (8,), jnp.uint8)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"{self.__name__}: key must be one PRNG key, got {type_name(key)} ({error}). "
                "Make one with jax.random.key(seed)"
            ) from None

    def _run(
        self,
        params: dict[str, Tensor],
        state: dict[str, Tensor],
        seed: Tensor | None,
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
        widens: bool,
    ) -> tuple[Result, dict[str, Tensor]]:
        """The module's call, on tensors that are its own to write."""
        arguments = Tree("", (state, args, kwargs), open_container, torch.is_tensor)
        given = [arguments.leaves[i] for i in arguments.arrays]
        if widens:  # JAX has no int64, and torch wants it for labels and indices
            own = [*self._buffers.values(), *[None] * (len(given) - len(state))]
            state, args, kwargs = arguments.with_arrays(map(_widened, given, own))
        tensors, versions = params | state, _versions(params)
        device = next((t.device for t in [*params.values(), *given, seed] if t is not None), _CPU)
        # The generators' lock also keeps two threads from binding their tensors at once.
        with keeping_generators(device) as generators:
            if seed is not None:
                seed_generators(int.from_bytes(to_bytes(seed)), device)
            result = torch.func.functional_call(self._skeleton, tensors, args, kwargs)
            if seed is None and generators != generator_states(device):
                raise ArgumentError(
                    f"{self.__name__} draws random numbers, as dropout does, and got no key. Pass "
                    "key=jax.random.key(...), or call module.eval() before jax_function"
                )
        self._check_purity(params, versions)
        return result, {name: tensors[name].detach() for name in state}

    def _check_purity(self, params: dict[str, Tensor], versions: dict[str, int]) -> None:
        for name, _ in _versions(params).items() - versions.items():
            raise ArgumentError(
                f"{self.__name__} writes its parameter {name} as it runs, and apply returns no new "
                "parameters. Make it a buffer, or make the change in the optimizer's step"
            )
        captures = current_captures()
        for tensor in captures.read.values() if captures else ():
            if name := self._originals.get(tensor):
                raise ArgumentError(
                    f"{self.__name__} reaches {name} through a closure, as in a hook or a patched "
                    "forward, so params can't take its place. Reach it through self"
                )

    def __repr__(self) -> str:
        return f"<dlhub.jax_function of {self.__name__}>"


def _skeleton(module: torch.nn.Module) -> torch.nn.Module:
    """A copy with the module's code and modes, whose parameters and buffers have no values."""
    stand_ins: dict[int, Nested] = {}
    for each in module.modules():
        # A result of an earlier call, as `weight_norm` keeps, can't be copied with its history.
        stand_ins |= {
            id(value): value.detach()
            for value in vars(each).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
    stand_ins |= {id(b): torch.empty_like(b, device="meta") for b in module.buffers()}
    stand_ins |= {
        id(p): torch.nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
        for p in module.parameters()
    }
    return copy.deepcopy(module, stand_ins)


def _widened(tensor: Tensor, buffer: Tensor | None) -> Tensor:
    """An int32 tensor as int64, unless it is for a buffer that was int32 in torch too."""
    is_narrowed = tensor.dtype == torch.int32 and (buffer is None or buffer.dtype == torch.int64)
    return tensor.long() if is_narrowed else tensor


def _versions(params: dict[str, Tensor]) -> dict[str, int]:
    return {name: each._version for name, each in params.items() if not each.is_inference()}
