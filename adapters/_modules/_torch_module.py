"""A JAX function as a torch module."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from dlhub._base import tracers
from dlhub._base.aliases import Argument, Array, Nested, Result
from dlhub._base.errors import ArgumentError, ExchangeError, type_name
from dlhub._exchange.containers import open_container
from dlhub._exchange.convert import convert
from dlhub._exchange.trees import Tree, is_array
from dlhub._transforms.bridge import bridge
from dlhub._transforms.pickling import pickled_function
from dlhub.adapters._jax._pullbacks import Rearranging
from dlhub.adapters._torch._modes import are_transforms_active

_DOUBLES = (torch.float64, torch.complex128)


class JaxModule(torch.nn.Module):
    """What `torch_module` gives. Each level of a path is a submodule that only holds tensors."""

    def __init__(self, apply: Callable[..., Result], params: Nested, state: Nested) -> None:
        super().__init__()
        if not callable(apply):
            raise ArgumentError(
                f"apply must be callable, got {type_name(apply)}. Pass apply(params, ...)"
            )
        params_layout, weights = _Layout.split("params", params)
        state_layout, buffers = (None, []) if state is None else _Layout.split("state", state)
        self._function = FlatApply(apply, params_layout, state_layout)
        for slot, tensor in zip(params_layout.slots, weights, strict=True):
            is_trained = tensor.is_floating_point() or tensor.is_complex()
            owner, name = self._place_for(slot.name)
            owner.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=is_trained))
        for slot, tensor in zip(state_layout.slots if state_layout else (), buffers, strict=True):
            owner, name = self._place_for(slot.name)
            owner.register_buffer(name, tensor)

    def _place_for(self, path: str) -> tuple[torch.nn.Module, str]:
        """The submodule that is to hold a tensor, and the tensor's name there."""
        owner: torch.nn.Module = self
        *levels, name = path.split(".")
        for level in levels:
            if level and not hasattr(owner, level):
                owner.add_module(level, torch.nn.Module())
            if (inner := owner._modules.get(level)) is None:
                name = level
                break
            owner = inner
        if not name or hasattr(owner, name):
            raise ArgumentError(
                f"params and state must give each array a name that is free in a torch module, got "
                f"{name!r} in {path!r}, which is empty or taken. Use another key"
            )
        return owner, name

    def forward(self, *args: Argument, **kwargs: Argument) -> Result:
        return tracers.call_untraced(self._call_with_weights, args, kwargs)

    def _call_with_weights(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Result:
        function = self._function
        params = function.params.tensors_of(self)
        buffers = function.state.tensors_of(self) if function.state else []
        _check_tensors(function.name, [*params, *buffers], (args, kwargs))
        # The gradient needs the state that the call started from, which is about to be overwritten.
        result, updates = function.bridged(params, [b.clone() for b in buffers], args, kwargs)
        if function.state:
            self._keep_state(function.state.slots, buffers, updates)
        return result

    def _keep_state(
        self, slots: list["_Slot"], buffers: list[Tensor], updates: list[Tensor]
    ) -> None:
        name, is_transformed = self._function.name, are_transforms_active()
        triples = list(zip(slots, buffers, updates, strict=True))
        for slot, buffer, update in triples:
            # Keys, and the counts that are folded into them, are uint32.
            if slot.unsigned_dtype == "uint32" and _is_backward() and _differ(buffer, update):
                raise ArgumentError(
                    f"{name} advances the state's {slot.name} while torch.utils.checkpoint runs it "
                    "again, so the gradient would be that of other random numbers. Pass the key as "
                    "an argument, or use jax.checkpoint inside the function"
                )
        for slot, buffer, update in triples:
            # torch.func refuses a write to a tensor that it wasn't given, even of the same values.
            if is_transformed and not _differ(buffer, update):
                continue
            try:
                buffer.copy_(update.detach())
            except RuntimeError as error:
                if not is_transformed:
                    raise
                raise ArgumentError(
                    f"{name} updates the state's {slot.name}, which torch.func allows only for a "
                    "tensor that is among the transform's arguments, and mapped under vmap. Pass "
                    "the buffers in, through torch.func.functional_call"
                ) from error

    def extra_repr(self) -> str:
        return self._function.name


class _Slot(NamedTuple):
    """One array of a pytree, and how a tensor stands for it."""

    place: int  # among the leaves
    name: str
    key_impl: object  # of a PRNG key, which is held as its data; else None
    # Of unsigned integers of over a byte, which few of torch's operators and collectives take.
    # They are held as signed ones with the same bits.
    unsigned_dtype: str | None

    @classmethod
    def of(cls, place: int, name: str, array: jax.Array) -> "_Slot":
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        dtype = "uint32" if is_key else array.dtype.name
        unsigned = dtype if dtype in ("uint16", "uint32", "uint64") else None
        return cls(place, name, jax.random.key_impl(array) if is_key else None, unsigned)

    def encode(self, array: jax.Array) -> jax.Array:
        array = array if self.key_impl is None else jax.random.key_data(array)
        return array.view(self.unsigned_dtype[1:]) if self.unsigned_dtype else array

    def decode(self, array: jax.Array) -> jax.Array:
        array = array.view(self.unsigned_dtype) if self.unsigned_dtype else array
        impl: Any = self.key_impl
        return array if impl is None else jax.random.wrap_key_data(array, impl=impl)


@dataclass(frozen=True)
class _Layout:
    """A pytree without its arrays. Its other leaves, such as functions, stay as they are."""

    structure: Any
    leaves: list[Argument]  # with None for each array
    slots: list[_Slot]

    @classmethod
    def split(cls, name: str, tree: Nested) -> tuple["_Layout", list[Tensor]]:
        """The layout, and a copy of each array. One that is the whole tree gets `name`."""
        found, structure = jax.tree.flatten_with_path(tree)
        leaves, slots, arrays = [], [], {}
        for place, (path, leaf) in enumerate(found):
            leaves.append(None if is_array(leaf) else leaf)
            if is_array(leaf):
                array = leaf if isinstance(leaf, jax.Array) else convert(leaf, "jax", narrow=True)
                dotted = jax.tree_util.keystr(path, simple=True, separator=".") if path else name
                slots.append(_Slot.of(place, dotted, array))
                arrays[place] = slots[-1].encode(array)
        if found and not slots:
            raise ArgumentError(
                f"{name} must be a pytree of arrays, got a {type_name(tree)} with none. "
                "Pass its arrays in a dict, or register its class with jax.tree_util"
            )
        return cls(structure, leaves, slots), convert([*arrays.values()], "torch", copy=True)

    def tensors_of(self, module: torch.nn.Module) -> list[Tensor]:
        """They are looked up in each call, since `functional_call` and FSDP replace them."""
        return [operator.attrgetter(slot.name)(module) for slot in self.slots]

    def filled(self, arrays: Sequence[Array]) -> Nested:
        leaves = list(self.leaves)
        for slot, array in zip(self.slots, arrays, strict=True):
            leaves[slot.place] = slot.decode(array)
        return self.structure.unflatten(leaves)

    def difference(self, tree: Nested) -> str | None:
        """How a tree differs from this layout, if it does in more than its arrays."""
        found, structure = jax.tree.flatten_with_path(tree)
        if structure != self.structure:
            return f"{structure} in place of {self.structure}"
        for (path, leaf), own in zip(found, self.leaves, strict=True):
            if (None if is_array(leaf) else leaf) != own:
                new = "an array" if is_array(leaf) else repr(leaf)
                old = "an array" if own is None else repr(own)
                return f"{new} in place of {old} as state{jax.tree_util.keystr(path)}"
        return None

    def arrays_of(self, tree: Nested) -> list[Array]:
        """The arrays of a tree with this layout, as JAX's."""
        leaves = jax.tree.leaves(tree)
        return [jnp.asarray(leaves[slot.place]) for slot in self.slots]

    def parts(self) -> tuple[Nested, ...]:
        """A tree goes in place of the structure, whose own pickle loses Equinox's sentinels."""
        outline = self.structure.unflatten(range(len(self.leaves)))
        return outline, list(map(pickled_function, self.leaves)), list(map(tuple, self.slots))

    @classmethod
    def from_parts(cls, outline: Nested, leaves: list[Argument], slots: Nested) -> "_Layout":
        return cls(jax.tree.structure(outline), leaves, [_Slot(*slot) for slot in slots])


class FlatApply(Rearranging):
    """The user's function over lists of arrays. It never changes, so a module's copies share it."""

    def __init__(
        self, apply: Callable[..., Result], params: _Layout, state: _Layout | None
    ) -> None:
        self.name = self.__name__ = getattr(apply, "__name__", type_name(apply))
        self.applies, self.params, self.state = apply, params, state
        # torch's labels and indices are int64. Each is checked as it is narrowed.
        self.bridged = bridge(self, "jax", narrow=True)

    def __call__(
        self,
        params: list[Array],
        state: list[Array],
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
    ) -> tuple[Result, list[Array]]:
        if self.state is None:
            return self.applies(self.params.filled(params), *args, **kwargs), []
        given = self.state.filled(state)
        arrays = self.state.arrays_of(given)  # now, since the function may change its containers
        found = self.applies(self.params.filled(params), given, *args, **kwargs)
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise ArgumentError(
                f"{self.name} was given a state, so it must return (result, new_state), got "
                f"{type_name(found)}. Return both, or leave state out"
            )
        if difference := self.state.difference(found[1]):
            raise ArgumentError(
                f"{self.name} must return a state that differs only in its arrays from the one it "
                f"was given, got {difference}. Keep its containers, and make each value that "
                "changes an array"
            )
        updates = []
        for slot, old, new in zip(
            self.state.slots, arrays, self.state.arrays_of(found[1]), strict=True
        ):
            if new.shape != old.shape:
                raise ArgumentError(
                    f"{self.name} must return the state's {slot.name} with the shape {old.shape}, "
                    f"got {new.shape}. Give the first state the shape that it will keep"
                )
            # A float is rounded to its buffer's dtype, which `.to` may have changed.
            are_floats = all(jnp.issubdtype(each.dtype, jnp.floating) for each in (old, new))
            if new.dtype != old.dtype and not are_floats:
                raise ArgumentError(
                    f"{self.name} must return the state's {slot.name} as {old.dtype}, got "
                    f"{new.dtype}. Cast it, or give the first state the dtype that it will keep"
                )
            updates.append(slot.encode(new))
        return found[0], jax.lax.stop_gradient(updates)

    def parts(self) -> tuple[Nested, ...]:
        """What a pickle holds of it."""
        return (
            pickled_function(self.applies),
            self.params.parts(),
            self.state and self.state.parts(),
        )

    @classmethod
    def from_parts(cls, apply: Callable[..., Result], params: Nested, state: Nested) -> "FlatApply":
        return cls(apply, _Layout.from_parts(*params), state and _Layout.from_parts(*state))

    def __deepcopy__(self, memo: dict[int, object]) -> "FlatApply":
        return self


def _check_tensors(name: str, own: list[Tensor], arguments: Nested) -> None:
    """The bridge narrows integers for JAX, and would narrow doubles too."""
    for tensor in own + Tree("", arguments, open_container).leaves:
        if not isinstance(tensor, Tensor):
            continue
        if tensor.is_meta:
            raise ExchangeError(
                f"{name} got a meta tensor, which has no values. Give the module real ones with "
                "to_empty and load_state_dict, and call it on real tensors"
            )
        if tensor.dtype in _DOUBLES and not jax.enable_x64.value:
            raise ExchangeError(
                f"{name} got a tensor of {tensor.dtype}, which JAX would silently narrow while x64 "
                "is off. Cast it, or call jax.config.update('jax_enable_x64', True)"
            )


def _is_backward() -> bool:
    return bool(ModuleTracker().is_bw)


def _differ(old: Tensor, new: Tensor) -> bool:
    """Under `vmap`, whether they do in any example."""
    differs = ((old != new) & ~(old.isnan() & new.isnan())).any()
    return bool(torch.func.debug_unwrap(differs).any())
