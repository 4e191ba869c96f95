"""Gradient rules as objects: what they return, what they hold on to, and how they are pickled."""

import contextvars
import functools
import inspect
import io
import pickle
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

from dlhub._base.aliases import Gradient, Result
from dlhub._base.errors import ArgumentError, type_name
from dlhub._kernels.core import GradientRule
from dlhub._signatures.signature import Signature, inputs_of

_is_inside_cloudpickle = contextvars.ContextVar("is_inside_cloudpickle", default=False)


def checked_gradients(name: str, signature: Signature, found: Result) -> Sequence[Gradient]:
    """What a rule returned, as one item for each input."""
    inputs, is_sequence = inputs_of(signature), isinstance(found, tuple | list)
    if not is_sequence and found is not None and len(inputs) == 1:
        return (found,)
    if not is_sequence or len(found) != len(inputs):
        raise ArgumentError(
            f"{name}: its defvjp rule must return {len(inputs)} gradients, for "
            f"{', '.join(parameter.name for parameter in inputs)}, got "
            f"{len(found) if is_sequence else type_name(found)}. "
            "Return a tuple, with None for an input that has none"
        )
    return tuple(found)


def rebound(rule: GradientRule, old: object, new: object) -> GradientRule:
    """`rule`, with `new` wherever its closure has `old`."""
    if not isinstance(rule, FunctionType):
        return rule
    cells = rule.__closure__ or ()
    if not any(contents(cell) is old for cell in cells):
        return rule
    closure = tuple(CellType(new) if contents(cell) is old else cell for cell in cells)
    copy = FunctionType(rule.__code__, rule.__globals__, None, rule.__defaults__, closure)
    copy.__kwdefaults__ = rule.__kwdefaults__
    functools.update_wrapper(copy, rule)
    del copy.__dict__["__wrapped__"]
    return copy


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # its variable isn't assigned yet
        return None


class ByValue:
    """Pickles as `value` does under cloudpickle, which takes a function that has no global name."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content(),)

    def content(self) -> bytes:
        return _dumps(self._value, ())


class LocalRule:
    """The pickle of a rule that was defined inside a function. It may call its own kernel."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def restore(self, owner: object) -> GradientRule:
        rule: GradientRule = Unpickler(self._content, owner).load()
        return rule


class Unpickler(pickle.Unpickler):
    """Opens a pickle of this module's, in which `owner` stands for the rule's own kernel."""

    def __init__(self, content: bytes, owner: object = None) -> None:
        super().__init__(io.BytesIO(content))
        self._owner = owner
        self.named: dict[tuple[str, str], object] = {}  # the globals that it has looked up

    def persistent_load(self, name: object) -> object:
        return self._owner

    def find_class(self, module: str, name: str) -> object:
        return self.named.setdefault((module, name), super().find_class(module, name))


def by_value(rule: GradientRule | None, owners: Sequence[object]) -> bytes | None:
    """A pickle of `rule` alone, which is empty for no rule. None if it belongs in the outer one.

    An object may have other uses there, and two kernels' rules may call each other.
    """
    if rule is None:
        return b""
    is_function = isinstance(getattr(rule, "func", rule), FunctionType)
    return _dumps(rule, owners) if is_function and not _is_inside_cloudpickle.get() else None


def picklable(rule: GradientRule | None, owners: Sequence[object]) -> object:
    """`rule` itself, if pickle can name it or cloudpickle is at work already."""
    name = "" if rule is None else getattr(inspect.unwrap(rule), "__qualname__", "")
    if rule is None or "<" not in name or _is_inside_cloudpickle.get():
        return rule
    return LocalRule(_dumps(rule, owners))


def _dumps(value: object, owners: Sequence[object]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, found: object) -> str | None:
            return "owner" if any(found is owner for owner in owners) else None

    stream, token = io.BytesIO(), _is_inside_cloudpickle.set(True)
    try:
        Pickler(stream).dump(value)
    finally:
        _is_inside_cloudpickle.reset(token)
    return stream.getvalue()
