"""A torch module without its weights, from which each call gets a module of its own.

`torch.func.functional_call` swaps one module's tensors in and out. That misses a weight which a
list also holds, lets one call's attributes reach the next, and has swapped the weights out again by
the time that a checkpointed layer is recomputed for its gradient.
"""

import copy
import gc
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dlhub._base.errors import ArgumentError
from dlhub._exchange.containers import PLAIN_VALUES
from dlhub.adapters._torch._captures import address_of

# Code, which copies of a module share.
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, torch.fx.Graph)


def without_weights(module: Module) -> Module:
    """A copy with the module's code and modes. Its weights and views of them have no values."""
    weights = {id(each): each for each in (*module.parameters(), *module.buffers())}
    addresses = set(map(address_of, weights.values())) - {0}
    stand_ins: dict[int, Tensor] = {}
    for _, value in _attributes(module):
        for held in _reached(value):
            if isinstance(held, Tensor) and address_of(held) in addresses:
                stand_ins[id(held)] = torch.empty_like(held, device="meta")
            elif isinstance(held, Tensor) and not held.is_leaf:
                # An earlier result, as `weight_norm` keeps, can't be copied with its history.
                stand_ins[id(held)] = held.detach().clone()
    stand_ins |= {id(b): torch.empty_like(b, device="meta") for b in module.buffers()}
    stand_ins |= {
        id(p): torch.nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
        for p in module.parameters()
    }
    try:
        return copy.deepcopy(module, stand_ins)
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(
            f"module must be one that copy.deepcopy takes, got a {type(module).__name__} that it "
            f"doesn't ({error}). Remove that attribute, or leave it out in __getstate__"
        ) from error


class Skeleton:
    """What `without_weights` gave, with what it takes to copy it quickly."""

    def __init__(self, outline: Module) -> None:
        self.outline = outline
        self.params: dict[str, Tensor] = dict(outline.named_parameters())
        self.buffers = dict(outline.named_buffers())
        self.constants: dict[str, list[Tensor]] = {}  # other tensors, by the attribute with them
        self._shared: dict[int, object] = {}
        self._containers: list[Any] = []
        modules = list(outline.modules())
        replaced = set(map(id, [*modules, *self.params.values(), *self.buffers.values()]))
        for name, value in _attributes(outline):
            reached = list(_reached(value))
            if tensors := [t for t in reached if isinstance(t, Tensor) and id(t) not in replaced]:
                self.constants[name] = tensors
                self._shared |= {id(tensor): tensor for tensor in tensors}
            if replaced.isdisjoint(map(id, reached)):
                if type(value) in (dict, OrderedDict, list, set):
                    self._containers.append(value)
                else:  # it may be large, as a tokenizer is
                    self._shared[id(value)] = value
        # One with a `__getstate__` of its own, as a compiled module has, knows how it is copied.
        self._plain = [m for m in reversed(modules) if type(m).__getstate__ is Module.__getstate__]

    def filled(self, tensors: Mapping[str, Tensor]) -> Module:
        """A new module that has `tensors` wherever the outline has a parameter or a buffer."""
        made: dict[int, Any] = self._shared | {id(each): each.copy() for each in self._containers}
        made |= {id(each): tensors[name] for name, each in (self.params | self.buffers).items()}
        made |= {id(each): object.__new__(type(each)) for each in self._plain}
        for each in self._plain:
            vars(made[id(each)]).update(
                (name, value if type(value) in PLAIN_VALUES else copy.deepcopy(value, made))
                for name, value in vars(each).items()
            )
        return copy.deepcopy(self.outline, made)


def _attributes(module: Module) -> Iterator[tuple[str, object]]:
    """Those of the module and its submodules that may hold something, each with its dotted name."""
    for path, each in module.named_modules():
        for name, value in vars(each).items():
            if type(value) not in PLAIN_VALUES:
                yield f"{path}.{name}".removeprefix("."), value


def _reached(value: object) -> Iterator[object]:
    """`value` and all that it holds, without looking inside a tensor or a module."""
    due, seen = [value], set()
    while due:
        each = due.pop()
        if type(each) in PLAIN_VALUES or id(each) in seen or isinstance(each, _CODE):
            continue
        seen.add(id(each))
        yield each
        if not isinstance(each, Tensor | Module):
            due += gc.get_referents(each)
