"""The containers that `convert`, `explain` and `bridge` look into."""

import collections
import dataclasses
import types
from collections.abc import Mapping

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

import dlhub


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    note: str = "kept"


@dataclasses.dataclass
class Derived:
    scale: dataclasses.InitVar[int]
    note: str = "kept"

    def __post_init__(self, scale):
        self.x = scale


class Named(dict):
    def __init__(self, note, **items):
        super().__init__(items)
        self.note = note


class ItemsAsAttributes(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Items(list):
    pass


class Lookup(Mapping):
    def __init__(self, note, *, x):
        self._items, self.note = {"x": x}, note

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Holder:
    def __init__(self, x, note="kept"):
        self.x, self.note = x, note


class JaxNode(Holder):
    pass


class TorchNode(Holder):
    pass


jax.tree_util.register_pytree_node(
    JaxNode, lambda node: ([node.x], node.note), lambda note, parts: JaxNode(*parts, note)
)
_pytree.register_pytree_node(
    TorchNode, lambda node: ([node.x], node.note), lambda parts, note: TorchNode(*parts, note)
)


def attribute(container):
    return container.x


def item(container):
    return container["x"]


def first(container):
    return container[0]


# name: (make one around an array, get the array back, its path)
CONTAINERS = {
    "frozen dataclass": (Frozen, attribute, ".x"),
    "dataclass with a derived field": (Derived, attribute, ".x"),
    "dict subclass": (lambda x: Named("kept", x=x), item, "['x']"),
    "items as attributes": (lambda x: ItemsAsAttributes(x=x), attribute, "['x']"),
    "its own __dict__": (lambda x: OwnDict(x=x), attribute, "['x']"),
    "mirrored": (lambda x: Mirrored(x=x), attribute, "['x']"),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), item, "['x']"),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), item, "['x']"),
    "mapping": (lambda x: Lookup("kept", x=x), item, "['x']"),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), item, "['x']"),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), item, "['x']"),
    "deque": (lambda x: collections.deque([x], 3), first, "[0]"),
    "list subclass": (lambda x: Items([x]), first, "[0]"),
    "UserList": (lambda x: collections.UserList([x]), first, "[0]"),
    "struct sequence": (lambda x: torch.return_types.max([x, 1]), first, "[0]"),
    "BatchEncoding": (lambda x: BatchEncoding({"x": x}, n_sequences=2), attribute, "['x']"),
    "ModelOutput": (
        lambda x: BaseModelOutput(last_hidden_state=x),
        lambda output: output.last_hidden_state,
        "['last_hidden_state']",
    ),
    "JAX pytree": (JaxNode, attribute, "[<flat index 0>]"),
    "torch pytree": (TorchNode, attribute, "[0]"),
}
each_container = pytest.mark.parametrize(
    ("make", "get", "path"), CONTAINERS.values(), ids=CONTAINERS
)


@each_container
def test_a_container_keeps_its_type_and_its_other_state(make, get, path):
    x = np.arange(3.0)
    given = make(x)
    for result in (dlhub.convert(given, "torch"), dlhub.convert({"in": [given]}, torch)["in"][0]):
        assert type(result) is type(given)
        assert get(result).data_ptr() == x.ctypes.data
        for name in ("note", "default_factory", "maxlen", "n_sequences"):
            if name in dir(given):
                assert getattr(result, name) == getattr(given, name)
    assert get(given) is x
    assert [step.name for step in dlhub.explain(given, "torch").steps] == [f"x{path}"]
    out = make(torch.zeros(3, dtype=torch.float64))
    assert get(dlhub.convert(given, "torch", out=out)).tolist() == [0, 1, 2]


@each_container
def test_one_that_holds_no_array_comes_back_itself(make, get, path):
    given = make(1.5)
    assert dlhub.convert(given, "torch") is given
    assert dlhub.convert([np.ones(1), given, given], "torch")[2] is given


@each_container
def test_a_bridge_takes_and_returns_it_and_gradients_flow(make, get, path):
    doubled = dlhub.bridge(lambda given: make(get(given).mul(2)), "torch")
    assert get(doubled(make(np.ones(2)))).tolist() == [2, 2]
    assert jax.grad(lambda x: get(doubled(make(x))))(1.0) == 2


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert dlhub.convert(state, "numpy")._metadata == state._metadata


def test_an_array_that_is_also_a_container_is_an_array():
    @dataclasses.dataclass
    class Reversed:
        memory: np.ndarray

        def __dlpack__(self, **options):
            return self.memory[::-1].__dlpack__(**options)

    assert dlhub.convert([Reversed(np.arange(2))], "torch")[0].tolist() == [1, 0]


def test_cycles_and_repeats_cost_nothing_where_there_is_no_array():
    node = Derived(None)
    node.x, shared = [node], []
    for _ in range(100):
        shared = [shared, shared]
    result = dlhub.convert([np.ones(1), node, shared], "torch")
    assert result[1] is node
    assert result[2] is shared


def test_the_deepest_nesting():
    nested = np.ones(1)
    for _ in range(1000):
        nested = [nested]
    assert len(dlhub.convert(nested, "torch")) == 1
    with pytest.raises(dlhub.ArgumentError, match="x may nest 1000 containers"):
        dlhub.convert([nested], "torch")


def test_a_mapping_that_cannot_be_made_again_is_refused(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones(2))
    with np.load(tmp_path / "x.npz") as archive:
        with pytest.raises(dlhub.ArgumentError, match=r"a NpzFile can't be made.*Pass a dict"):
            dlhub.convert(archive, "torch")
        assert dlhub.convert(dict(archive), "torch")["x"].tolist() == [1, 1]
