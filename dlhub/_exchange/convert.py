"""`convert` and `explain`."""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

from dlhub._arrays.protocols import is_array_like
from dlhub._arrays.reading import checked_framework
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base import tracers
from dlhub._base.aliases import (
    Argument,
    Array,
    DeviceLike,
    DTypeLike,
    FrameworkLike,
    Nested,
    StreamLike,
)
from dlhub._base.errors import ArgumentError, naming_errors, suggestion, type_name
from dlhub._base.extension import _native
from dlhub._base.options import Options, checked_options
from dlhub._exchange import recipes
from dlhub._exchange.containers import open_container
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.filling import Filling, separate
from dlhub._exchange.report import Plan, Step
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree, is_array

_Function = TypeVar("_Function", bound=Callable[..., Nested])


class _NativeFirst(_native.NativeConvert):
    """`convert` as it is called: the native path, and then the function that this wraps."""

    __wrapped__: Callable[..., Nested]

    def __call__(self, /, *args: Argument, **named: Argument) -> Nested:
        # A call goes straight to the native slot. Only a tracer comes here.
        return self.__wrapped__(*args, **named)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        """As a function has, which also makes `help` show it as one."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return "convert"

    def __repr__(self) -> str:
        return "<function dlhub.convert>"


_NativeFirst._restore_native_call()
recipes.connect()


def _native_first(function: _Function) -> _Function:
    return cast(_Function, functools.update_wrapper(_NativeFirst(), function))


@_native_first
def convert(
    x: Nested,
    to: FrameworkLike,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    readonly: bool = False,
    contiguous: bool | None = None,
    align: int | None = None,
    narrow: bool = False,
    stream: StreamLike = None,
    dtype: DTypeLike = None,
    out: Nested = None,
) -> Nested:
    """Give an array, or a container of arrays, to the framework `to`, sharing memory if possible.

    Args:
        x: An array of any framework, a DLPack capsule or producer, or a container of them.
        to: A framework's name, any module with `from_dlpack`, or an example array.
        device: Where the result lives. By default it stays, if the target can hold it there.
        copy: False refuses to copy, True always does, and None copies when it must.
        readonly: A promise only to read the result, so read-only memory may be shared.
        contiguous: Ask for row-major order. None is what the target needs.
        align: Ask for an alignment in bytes. None is what the target needs.
        narrow: Let 64-bit data become 32-bit where the target has no 64-bit types.
        stream: The CUDA stream on which the result will be used.
        dtype: Cast to this. In a container it applies only to arrays of its own kind.
        out: An array of `to`'s framework, or a like container of them, to fill and return.

    >>> import numpy as np
    >>> convert({"weights": np.arange(3.0)}, "torch")
    {'weights': tensor([0., 1., 2.], dtype=torch.float64)}
    """
    options = checked_options(copy, readonly, contiguous, align, narrow, dtype)
    return tracers.call_untraced(_convert_planned, x, to, device, options, stream, out)


def _convert_planned(
    x: Nested,
    to: FrameworkLike,
    device: DeviceLike,
    options: Options,
    stream: StreamLike,
    out: Nested,
) -> Nested:
    target, tree = resolve_target(to, device), Tree("x", x, open_container)
    with StreamScope(stream, [target.framework]) as scope:
        if out is None:
            return convert_tree(tree, target, options, scope, bare_is_array=True)
        fillings = _plan_fillings(tree, out, target, options, scope)
        for filling in fillings:
            with naming_errors(filling.name):
                filling.prepare()
        for filling in fillings:
            with naming_errors(filling.out_name):
                filling.write()
    return out


def explain(x: Nested, to: FrameworkLike, **options: Argument) -> Plan:
    """What `convert` would do with the same arguments. Nothing is copied and no capsule consumed.

    >>> import numpy as np
    >>> explain(np.arange(4.0)[::-1], "torch").bytes_copied
    32
    """
    return tracers.call_untraced(_explain, x, to, options)


def _explain(x: Nested, to: FrameworkLike, options: dict[str, Argument]) -> Plan:
    defaults = dict(inspect.unwrap(convert).__kwdefaults__)
    for name in options.keys() - defaults.keys():
        raise ArgumentError(
            f"explain takes convert's options, got {name!r}.{suggestion(name, defaults)} "
            f"They are {', '.join(defaults)}"
        )
    options = defaults | options
    target, tree = resolve_target(to, options.pop("device")), Tree("x", x, open_container)
    scope, out = StreamScope(options.pop("stream"), [target.framework]), options.pop("out")
    checked, positions = checked_options(**options), _arrays(tree, True)
    with scope:
        if out is None:
            planned = _plan(tree, positions, target, checked, scope).values()
            steps = [conversion.plan.step(name) for name, conversion in planned]
        else:
            steps = [each.step() for each in _plan_fillings(tree, out, target, checked, scope)]
    passed = {
        i: _passed_through(name, leaf)
        for i, (name, leaf) in enumerate(zip(tree.names(), tree.leaves, strict=True))
        if not tree.is_bare and is_array_like(leaf) and not is_array(leaf)
    }
    in_order = sorted((dict(zip(positions, steps, strict=True)) | passed).items())
    return Plan(tuple(step for _, step in in_order))


def _passed_through(name: str, leaf: Argument) -> Step:
    reason = "it has only __array__, so in a container it is passed through"
    return Step(name, type_name(leaf), type_name(leaf), False, 0, reason, "convert it by itself")


def convert_tree(
    tree: Tree, target: Target, options: Options, scope: StreamScope, *, bare_is_array: bool = False
) -> Nested:
    """The tree with each of its arrays converted.

    No capsule is consumed until every leaf has been planned, so a refusal loses none.
    """
    leaves, pending = list(tree.leaves), _arrays(tree, bare_is_array)
    is_tried = tree.is_bare and bare_is_array
    if target == Target(target.framework) and options.dtype is None and not is_tried:
        # One leaf that needs the plan shouldn't slow the others.
        spelled = options.spelled()
        made = {i: _native.try_convert(leaves[i], target.framework, **spelled) for i in pending}
        pending = [i for i in pending if made[i] is None]
        leaves = [leaf if made.get(i) is None else made[i] for i, leaf in enumerate(leaves)]
    for i, (name, conversion) in _plan(tree, pending, target, options, scope).items():
        with naming_errors(name):
            leaves[i] = conversion.run(name)
    return tree.rebuild(leaves)


def _arrays(tree: Tree, bare_is_array: bool) -> list[int]:
    return [0] if tree.is_bare and bare_is_array else tree.arrays


def _plan(
    tree: Tree, positions: list[int], target: Target, options: Options, scope: StreamScope
) -> dict[int, tuple[str, Conversion]]:
    names, planned = tree.names() if positions else [], {}
    options = replace(options, in_container=not tree.is_bare)
    for i in positions:
        name, leaf = names[i], tree.leaves[i]
        origin = checked_framework(name, leaf, "an array, or a container of arrays")
        with naming_errors(name):
            planned[i] = name, Conversion(leaf, origin, target, options, scope)
    return planned


def _plan_fillings(
    tree: Tree, out: Nested, target: Target, options: Options, scope: StreamScope
) -> list[Filling]:
    arrays, places = _by_address("x", tree), _by_address("out", Tree("out", out, open_container))
    for address, (path, _) in (arrays | places).items():
        if address not in arrays or address not in places:
            has, lacks = ("x", "out") if address in arrays else ("out", "x")
            raise ArgumentError(
                f"out must have its arrays where x has, got one at {has}{path} and none at "
                f"{lacks}{path}. Give both the same structure, with keys that are equal"
            )
    options = replace(options, in_container=not tree.is_bare)
    fillings = [
        Filling(path, array, places[address][1], target, options, scope)
        for address, (path, array) in arrays.items()
    ]
    separate(fillings)
    return fillings


def _by_address(name: str, tree: Tree) -> dict[object, tuple[str, Array]]:
    """Each array with its path, by the keys that lead to it."""
    addresses, paths = tree.addresses(), tree.paths()
    found: dict[object, tuple[str, Array]] = {}
    for i in _arrays(tree, True):
        if addresses[i] in found:
            raise ArgumentError(
                f"{name} must have a key for each array, got two at {name}{paths[i]}. Register "
                "its container with keys that differ, or pass a dict"
            )
        found[addresses[i]] = paths[i], tree.leaves[i]
    return found
