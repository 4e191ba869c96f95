"""The plan for host arrays, in the form that the native path remembers and carries out.

A recipe depends only on the target and the options, and each of its rules only on a dtype. They
are made from the same parts as a `Conversion`, so that no option has a second meaning in C++.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np

from dlhub._arrays.framework import Framework
from dlhub._arrays.needs import Needs
from dlhub._base import copy_log
from dlhub._base.aliases import Argument, Array, FrameworkLike
from dlhub._base.dtypes import decode_dtype, encode_dtype
from dlhub._base.extension import _native
from dlhub._base.options import Options, checked_options
from dlhub._exchange.containers import Parts, open_container
from dlhub._exchange.conversion import needs_of, requested_cast
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import is_array

_Encoding = tuple[int, int, int]


class Rule(NamedTuple):
    """What becomes of the arrays of one dtype."""

    dtype: _Encoding
    narrowed: _Encoding  # in its place, while the target lacks `dtype`
    needs: Needs


class Recipe(NamedTuple):
    """What one spelling of `convert` asks for. native/recipe.cpp reads it."""

    route: object
    must_copy: bool
    may_copy: bool
    follows_example: bool  # `to` is an array, whose device the results take
    like: object  # else this has their `device`, or is None
    rule: Callable[[_Encoding, bool, bool], Rule | None]


def _recipe(to: FrameworkLike, spelled: dict[str, Argument]) -> Recipe | None:
    """None, or any error, leaves the call to the plan."""
    device = spelled.pop("device", None)
    target = Target(to) if isinstance(to, Framework) else resolve_target(to, device)
    framework, options = target.framework, checked_options(**spelled)
    may_copy = options.copy is not False and not copy_log.listeners
    if framework.route is None or target.device_name not in (None, "cpu"):
        return None
    if framework.receiver.copies_on_import and not may_copy:
        return None
    follows_example = device is None and not isinstance(to, str | ModuleType | Framework)
    like = None if follows_example or target.place is None else SimpleNamespace(device=target.place)
    rule = partial(_rule, framework, options)
    return Recipe(framework.route.handle, bool(options.copy), may_copy, follows_example, like, rule)


def _rule(
    framework: Framework, options: Options, given: _Encoding, at_home: bool, in_container: bool
) -> Rule | None:
    dtype = decode_dtype(*given)
    dtype = requested_cast(dtype, replace(options, in_container=in_container)) or dtype
    narrowed = framework.receiver.narrowed(dtype) if options.narrow else None
    needs = needs_of(framework, dtype, options, at_home=at_home)
    return Rule(encode_dtype(dtype), encode_dtype(narrowed or dtype), needs)


def open_natively(value: Argument) -> Parts | bool | None:
    """A container's parts, False for an array that has no route, and None for another value."""
    return open_container(value) or (False if is_array(value) else None)


def _open_or_box(value: Argument) -> Parts | bool | Array | None:
    """A NumPy scalar has no memory to read, so a 0-d array stands for it."""
    found = open_natively(value)
    return np.asarray(value) if found is False and isinstance(value, np.generic) else found


def connect() -> None:
    _native.connect_convert(_recipe, _open_or_box, Framework)
