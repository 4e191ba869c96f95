"""The containers around a model's arrays. Plain Python, so that torch.compile can trace it."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dlhub._base.errors import ArgumentError, type_name

_PLAIN = {"tuple": tuple, "list": list, "dict": dict}


class Placeholder:
    """Stands for the array at `index` of the flat ones, in an example of a structure."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclasses.dataclass(frozen=True)
class Node:
    """One level of the nesting around a model's arrays: a container, a constant or an array."""

    kind: str  # array, constant, tuple, list, namedtuple, dict or object
    value: Any = None  # an array's index, or the constant
    keys: tuple[Any, ...] = ()
    children: tuple["Node", ...] = ()
    type: Any = None

    def collect(self, name: str, given: Any, flat: list[Any]) -> None:
        """Put the arrays in `given` at their indices in `flat`."""
        if self.kind == "array":
            flat[self.value] = given
        elif self.kind == "constant":
            if not isinstance(given, type(self.value)) or given != self.value:
                raise ArgumentError(
                    f"{name} must be {self.value!r}, as when the model was exported, got another "
                    f"value ({type_name(given)}). Export it again for that value"
                )
        else:
            for key, child, part in zip(
                self.keys, self.children, self._parts(name, given), strict=True
            ):
                child.collect(f"{name}[{key!r}]", part, flat)

    def _parts(self, name: str, given: Any) -> Sequence[Any]:
        if self.kind not in ("dict", "object"):
            if isinstance(given, tuple | list) and len(given) == len(self.keys):
                return given
            wanted = f"a tuple or a list of {len(self.keys)}"
            found = f" of {len(given)}" if isinstance(given, tuple | list) else ""
        elif isinstance(given, Mapping):
            if len(given) == len(self.keys) and all(key in given for key in self.keys):
                return [given[key] for key in self.keys]
            wanted, found = f"a dict with the keys {list(self.keys)}", f" with {list(given)}"
        elif self.kind == "object" and all(hasattr(given, key) for key in self.keys):
            return [getattr(given, key) for key in self.keys]
        else:
            wanted, found = f"a dict with the keys {list(self.keys)}", ""
        raise ArgumentError(
            f"{name} must be {wanted}, got {type_name(given)}{found}. Nest it as the model does"
        )

    def build(self, flat: Sequence[Any]) -> Any:
        if self.kind == "array":
            return flat[self.value]
        if self.kind == "constant":
            return self.value
        parts = [child.build(flat) for child in self.children]
        if self.kind in ("tuple", "list"):
            return tuple(parts) if self.kind == "tuple" else parts
        if self.kind == "namedtuple":
            return self.type(*parts)
        fields = dict(zip(self.keys, parts, strict=True))
        return self.type(**fields) if self.kind == "object" else fields

    def text(self, types: Sequence[str]) -> str:
        if self.kind in ("array", "constant"):
            return types[self.value] if self.kind == "array" else repr(self.value)
        parts = [child.text(types) for child in self.children]
        if self.kind in ("tuple", "list"):
            return ("({})" if self.kind == "tuple" else "[{}]").format(", ".join(parts))
        return (
            "{" + ", ".join(f"{k}: {part}" for k, part in zip(self.keys, parts, strict=True)) + "}"
        )

    def encode(self) -> dict[str, Any]:
        if self.kind in ("array", "constant"):
            return {self.kind: self.value}
        pairs = [[key, child.encode()] for key, child in zip(self.keys, self.children, strict=True)]
        if self.kind in _PLAIN:
            return {self.kind: pairs}
        return {self.kind: pairs, "class": [self.type.__module__, self.type.__qualname__]}


def decode(record: Mapping[str, Any]) -> Node:
    kind = next(key for key in record if key != "class")
    if kind in ("array", "constant"):
        return Node(kind, record[kind])
    keys = tuple(key for key, _ in record[kind])
    children = tuple(decode(child) for _, child in record[kind])
    cls = None if kind in _PLAIN else _class(kind, keys, *record["class"])
    return Node(kind, None, keys, children, cls)


def _class(kind: str, keys: tuple[str, ...], module: str, name: str) -> Any:
    """The class if its module is imported; else a stand-in, since loading imports nothing."""
    found = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    if kind == "object":
        return found if isinstance(found, type) else dict
    if getattr(found, "_fields", None) == keys:
        return found
    return collections.namedtuple(name.rpartition(".")[2], keys, rename=True)


def describe(name: str, example: Any) -> Node:
    """The structure of `example`, whose arrays are Placeholders."""
    if isinstance(example, Placeholder):
        return Node("array", example.index)
    if example is None or type(example) in (bool, int, float, str):
        return Node("constant", example)
    fields: dict[Any, Any]
    if isinstance(example, tuple) and hasattr(example, "_fields"):
        kind, fields = "namedtuple", dict(zip(example._fields, example, strict=True))
    elif isinstance(example, tuple | list):
        kind, fields = "tuple" if isinstance(example, tuple) else "list", dict(enumerate(example))
    elif isinstance(example, Mapping) and all(type(key) in (int, str) for key in example):
        kind, fields = "object" if dataclasses.is_dataclass(example) else "dict", dict(example)
    elif dataclasses.is_dataclass(example):
        names = [field.name for field in dataclasses.fields(example) if field.init]
        kind, fields = "object", {key: getattr(example, key) for key in names}
    else:
        raise ArgumentError(
            f"model: {name} must be tensors in tuples, lists, dataclasses or dicts with str or int "
            f"keys, got {type_name(example)}. Wrap the module so that it uses those"
        )
    children = tuple(describe(f"{name}[{key!r}]", part) for key, part in fields.items())
    return Node(kind, None, tuple(fields), children, None if kind in _PLAIN else type(example))
