"""A torch module as a pure JAX function."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dlhub._arrays.reading import is_traced
from dlhub._base.aliases import Argument, Array, Result
from dlhub._base.errors import ArgumentError, ExchangeError, suggestion, type_name
from dlhub._exchange.containers import open_container
from dlhub._exchange.convert import convert
from dlhub._exchange.trees import Tree, is_array
from dlhub._transforms.bridge import bridge
from dlhub.adapters._modules._skeletons import Skeleton, without_weights
from dlhub.adapters._torch._captures import Captures, address_of, current_captures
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
    params = {name: _copied(name, each) for name, each in module.named_parameters()}
    state = {name: _copied(name, each) for name, each in module.named_buffers()}
    return TorchApply(without_weights(module), module), params, state


def _copied(name: str, tensor: Tensor) -> jax.Array:
    if torch.nn.parameter.is_lazy(tensor):
        raise ArgumentError(f"module: {name} has no shape yet. Call the module once first")
    if tensor.dtype in (torch.float64, torch.complex128) and not jax.enable_x64.value:
        raise ExchangeError(
            f"module: [{name!r}] is {str(tensor.dtype).removeprefix('torch.')}, which JAX would "
            "silently narrow while x64 is off. Cast it, as module.float() does, or call "
            "jax.config.update('jax_enable_x64', True)"
        )
    # Counts and indices are int64. Each is checked as it is narrowed.
    copied: jax.Array = convert({name: tensor}, "jax", copy=True, narrow=True)[name]
    return copied


class TorchApply:
    """`y, state = apply(params, state, *args, key=None, **kwargs)`, for a module's skeleton."""

    def __init__(self, outline: torch.nn.Module, original: torch.nn.Module | None = None) -> None:
        self.__name__, self._skeleton = type(outline).__name__, Skeleton(outline)
        # What a call mustn't read: the tensors that `params` and `state` take the place of.
        self._originals = WeakIdKeyDictionary()
        for module in [outline] if original is None else [outline, original]:
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                self._originals[tensor] = name
        self._watched_forms: set[tuple[int | str, ...]] = set()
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
        params = self._checked("params", params, self._skeleton.params)
        state = self._checked("state", state, self._skeleton.buffers)
        seed = None if key is None else self._seed(key)
        given = Tree("", (args, kwargs), open_container, _is_foreign)
        args, kwargs = given.with_arrays(_in_jax(given.leaves[i]) for i in given.arrays)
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
            shape = getattr(given.get(name), "shape", None)
            # A call may resize a buffer, as a cache that grows does.
            if shape is None or (what == "params" and shape != tensor.shape):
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
                "Make one with jax.random.key(seed). If the module has an argument of that name, "
                "pass it by position"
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
        arguments = Tree("", (params, state, args, kwargs), open_container, torch.is_tensor)
        given = [arguments.leaves[i] for i in arguments.arrays]
        if widens:  # JAX has no int64, and torch wants it for labels and indices
            own = [*self._skeleton.params.values(), *self._skeleton.buffers.values()]
            widened = map(_widened, given, [*own, *[None] * (len(given) - len(own))])
            params, state, args, kwargs = arguments.with_arrays(widened)
        device = next((t.device for t in [*given, seed] if t is not None), _CPU)
        module = self._skeleton.filled(params | state)
        with (
            keeping_generators(device) as generators,
            self._kept_pure(module, params, (len(args), *kwargs), given),
        ):
            if seed is not None:
                seed_generators(int.from_bytes(to_bytes(seed)), device)
            result = module(*args, **kwargs)
            if seed is None and generators != generator_states(device):
                raise ArgumentError(
                    f"{self.__name__} draws random numbers, as dropout does, and got no key. Pass "
                    "key=jax.random.key(...), or call module.eval() before jax_function"
                )
        buffers = dict(module.named_buffers(remove_duplicate=False)) if state else {}
        for name in state.keys() - buffers.keys():
            raise ArgumentError(
                f"{self.__name__} removes its buffer {name} as it runs, and apply must return the "
                "state that it was given. Keep a tensor there"
            )
        return result, {name: buffers[name].detach() for name in state}

    @contextlib.contextmanager
    def _kept_pure(
        self,
        module: torch.nn.Module,
        params: dict[str, Tensor],
        form: tuple[int | str, ...],
        given: list[Tensor],
    ) -> Iterator[None]:
        """Surround a call, to refuse one that `params` and `state` don't account for.

        Watching its operators is slow. Under a transform the bridge does that in some runs anyway.
        Otherwise it is done for the first call of each `form`.
        """
        constants, captures = self._skeleton.constants, current_captures()
        before = [_marks(each) for each in (params, constants)]
        with contextlib.ExitStack() as stack:
            if captures is None and form not in self._watched_forms:
                stack.enter_context((captures := Captures(given)).watching())
            try:
                yield
            finally:  # a tensor with no values may be why it raised
                stack.close()
                if captures:
                    self._check_reads(captures, module)
        found = dict(module.named_parameters(remove_duplicate=False))
        for name, marks in _marks(params | {n: found[n] for n in params if n in found}).items():
            is_written = captures and address_of(params[name]) in captures.written_addresses
            if is_written or marks != before[0][name]:
                raise ArgumentError(
                    f"{self.__name__} writes its parameter {name} as it runs, and apply returns no "
                    "new parameters. Compute from it out of place, make it a buffer, or make the "
                    "change in the optimizer's step"
                )
        for name, _ in _marks(constants).items() - before[1].items():
            raise self._lost_update(name)
        self._watched_forms.add(form)

    def _check_reads(self, captures: Captures, module: torch.nn.Module) -> None:
        for tensor in captures.read.values():
            if name := self._originals.get(tensor):
                captures.undo()
                raise ArgumentError(
                    f"{self.__name__} reaches {name} through a closure, as in a hook or a patched "
                    "forward, so params and state can't take its place. Reach it through self"
                )
        for name, tensors in self._skeleton.constants.items():
            for old in (tensor for tensor in tensors if id(tensor) in captures.read):
                if old.is_meta:
                    raise ArgumentError(
                        f"{self.__name__} reads {name}, a view that was taken of a weight before "
                        "the call, so params and state can't reach it. Take the view in forward"
                    )
                was, new = map(_attribute, (self._skeleton.outline, module), (name, name))
                # A cache is replaced by a tensor of another size or type, and may be made again.
                if was is old and new is not old and _type_of(new) == _type_of(old):
                    raise self._lost_update(name)

    def _lost_update(self, name: str) -> ArgumentError:
        return ArgumentError(
            f"{self.__name__} updates {name} as it runs, and only buffers are in the state that "
            "apply returns. Make it one with register_buffer"
        )

    def __repr__(self) -> str:
        return f"<dlhub.jax_function of {self.__name__}>"


def _is_foreign(leaf: Argument) -> bool:
    return is_array(leaf) and not isinstance(leaf, jax.Array) and not is_traced(leaf)


def _in_jax(array: Array) -> jax.Array:
    """A copy. NumPy's float64 is narrowed, as `jax.jit` would, but a tensor's is refused."""
    narrow = not isinstance(array, Tensor) or array.dtype == torch.int64
    return jnp.array(convert(array, "jax", narrow=narrow))


def _widened(tensor: Tensor, weight: Tensor | None) -> Tensor:
    """An int32 tensor as int64, unless it is for a weight that was int32 in torch too."""
    is_narrowed = tensor.dtype == torch.int32 and (weight is None or weight.dtype == torch.int64)
    return tensor.long() if is_narrowed else tensor


def _marks(tensors: Mapping[str, Tensor | list[Tensor]]) -> dict[str, tuple[object, ...]]:
    """For each name, what changes when one of its tensors is written or replaced."""
    return {
        name: tuple(
            (address_of(each), None if each.is_inference() else each._version)
            for each in (held if isinstance(held, list) else [held])
        )
        for name, held in tensors.items()
    }


def _attribute(module: torch.nn.Module, name: str) -> object:
    path, _, last = name.rpartition(".")
    return vars(module.get_submodule(path)).get(last)


def _type_of(value: object) -> object:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None
