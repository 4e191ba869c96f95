"""`bridge`: a function of one framework, called with another's arrays."""

import functools
from collections.abc import Callable, Iterable
from types import MethodType, ModuleType
from typing import Any

from dlhub._arrays.capabilities import CallingConvention, Precompiled
from dlhub._arrays.framework import Framework
from dlhub._arrays.reading import checked_framework, is_traced, read
from dlhub._arrays.registry import framework_named, framework_of, frameworks_offering
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base import tracers
from dlhub._base.aliases import Argument, Array, FrameworkLike, Result
from dlhub._base.errors import ArgumentError, Error, naming_errors, type_name
from dlhub._base.extension import _native
from dlhub._base.options import Options, checked_options
from dlhub._exchange.containers import PLAIN_VALUES, Parts, open_container
from dlhub._exchange.convert import convert_tree
from dlhub._exchange.recipes import open_natively
from dlhub._exchange.saved_writes import reporting_writes
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Rebuilt, Tree, is_array
from dlhub._transforms.bridged_arguments import BridgedArguments, is_borrowed, keeps_writes
from dlhub._transforms.bridged_containers import BridgedContainers
from dlhub._transforms.bridged_writes import CopiedArgument, write_back
from dlhub._transforms.flat_function import FlatFunction
from dlhub._transforms.traced_function import TracedFunction


def bridge(
    fn: Callable[..., Result],
    framework: FrameworkLike,
    *,
    copy: bool | None = None,
    readonly: bool = False,
    narrow: bool = False,
) -> Callable[..., Result]:
    """Make `fn`, written for `framework`, take and return the arrays of whichever one calls it.

    Gradients flow between torch and JAX. The result can also be registered as a TVM function.

    Args:
        fn: Any callable. Its arguments and results may be nested in containers.
        framework: The name or the module of the framework whose arrays `fn` takes.
        copy: False refuses to copy. True gives `fn` copies, so that its writes stay its own.
        readonly: A promise that arguments and results are only read, so that any may be shared.
        narrow: Let 64-bit data become 32-bit on its way into JAX.

    >>> import numpy as np, torch
    >>> bridge(np.sort, "numpy")(torch.tensor([2, 1]))
    tensor([1, 2])
    """
    if not callable(fn):
        raise ArgumentError(
            f"fn must be callable, got {type_name(fn)}. Pass a function or a module"
        )
    options = checked_options(copy, readonly, None, None, narrow)
    return Bridged(fn, framework, options)


class Bridged:
    """What `bridge` gives. It passes for its function: by name, as a method, and in a pickle."""

    __qualname__: str
    __wrapped__: Callable[..., Result]

    def __init__(
        self, fn: Callable[..., Result], framework: FrameworkLike, options: Options
    ) -> None:
        name = getattr(fn, "__name__", type_name(fn))
        self._crossing = _Bridge(name, fn, resolve_target(framework).framework, options)
        self._module = framework.__name__ if isinstance(framework, ModuleType) else None
        self.__name__ = self.__qualname__ = name
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Argument, **kwargs: Argument) -> Result:
        try:
            return tracers.call_untraced(self._crossing.call, args, kwargs)
        except BaseException as error:
            self._crossing.advise(error)
            if not kwargs and (callers := _possible_callers(args)):
                del args  # a traceback must not keep borrowed tensors
                for caller in callers:
                    caller.send_error(error)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else MethodType(self, instance)

    @property
    def _parts(self) -> tuple[Callable[..., Result], str, str | None, dict[str, Any]]:
        """The function, its framework's name and perhaps module, and the options."""
        crossing = self._crossing
        return crossing.fn, crossing.home.name, self._module, crossing.options.spelled()

    def __deepcopy__(self, memo: dict[int, object]) -> "Bridged":
        return self  # as for a function

    def __repr__(self) -> str:
        return f"<dlhub.bridge of {self.__name__}, a {self._crossing.home.name} function>"


def _possible_callers(args: tuple[Argument, ...]) -> list[CallingConvention]:
    """The conventions of the frameworks whose compiled code may have passed `args`."""
    return [
        framework.convention
        for framework in frameworks_offering("callbacks")
        if framework.convention and all(framework_of(a) is framework for a in args if is_array(a))
    ]


def _unpacked(value: Argument) -> Argument:
    """With the containers of compiled code as Python's."""
    for framework in frameworks_offering("callbacks"):
        if framework.convention:
            value = framework.convention.unpack_argument(value)
    return value


def _open_natively(value: Argument) -> Parts | bool | None:
    return open_natively(value) if _unpacked(value) is value else False


def _labels(tree: Tree) -> list[str]:
    """From ['args'][0] to args[0], for each array."""
    paths = tree.paths()
    return [paths[i][2:].replace("']", "", 1) for i in tree.arrays]


class _Bridge:
    """A function of the framework `home`, and how other frameworks' arrays cross to it."""

    def __init__(
        self, name: str, fn: Callable[..., Result], home: Framework, options: Options
    ) -> None:
        self.name, self.fn, self.home, self.options = name, fn, home, options
        self._spelled, self._keeps_writes = options.spelled(), keeps_writes(home, options)

    def call(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Result:
        """The native way, if all the arrays are plain ones on the host."""
        values = (*args, *kwargs.values()) if kwargs else args
        entry = _native.try_enter(
            values, self._keeps_writes, _open_natively, self.home, **self._spelled
        )
        if entry is None:
            return self._call_planned(args, kwargs)
        given, caller, to, copies, rebuilt, arrays, saved = entry
        if self._is_staged_by(caller):
            return self._call_planned(args, kwargs)
        if caller.convention:
            caller.convention.forget_error()
        containers = BridgedContainers(rebuilt, arrays) if rebuilt else None
        fn = functools.partial(self._call_watched, saved) if saved else self.fn
        try:
            if kwargs:
                named = dict(zip(kwargs, given[len(args) :], strict=True))
                result = fn(*given[: len(args)], **named)
            else:
                result = fn(*given)
            for _, views in copies:
                if not _native.same(*views):
                    self._write_back(copies, self._tree(args, kwargs))
                    break
        finally:
            if containers:
                containers.leave(lambda value: self._leave(value, self._host_target(caller, to)))
        if type(result) in PLAIN_VALUES:
            return result
        spelled = {} if caller is self.home else self._spelled
        converted = _native.try_convert(result, to if caller.has_arrays else "tvm", **spelled)
        return (
            self._leave(result, self._host_target(caller, to)) if converted is None else converted
        )

    def _is_staged_by(self, caller: Framework) -> bool:
        """Under `jax.jit`, a call on constants belongs to the program too: it may have effects."""
        return caller is not self.home and bool(caller.tracing and caller.tracing.is_staging())

    def _call_watched(self, saved: list[Array], /, *args: Argument, **kwargs: Argument) -> Result:
        with reporting_writes(self.name, saved):
            return self.fn(*args, **kwargs)

    def advise(self, error: BaseException) -> None:
        """Add to an error of the function's what its framework knows about the cause."""
        if self.home.advice and not isinstance(error, Error) and (note := self.home.advice(error)):
            error.add_note(note)

    def _write_back(self, copies: Iterable[tuple[Array, tuple[View, View]]], tree: Tree) -> None:
        names = dict(zip((id(tree.leaves[i]) for i in tree.arrays), self._names(tree), strict=True))
        write_back(
            [
                CopiedArgument(
                    array, _framework(array), source, names.get(id(array), self.name), copy
                )
                for array, (source, copy) in copies
            ],
            self.home,
        )

    def _call_planned(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Result:
        for framework in frameworks_offering("callbacks"):
            if framework.convention:
                framework.convention.forget_error()
        args = tuple(map(_unpacked, args))
        tree = self._tree(args, kwargs)
        arrays = [tree.leaves[i] for i in tree.arrays]
        if not arrays:
            return self.fn(*args, **kwargs)
        if traced := [array for array in arrays if is_traced(array)]:
            return self._call_traced(_framework(traced[0]), tree)
        target = self._target(args, kwargs)
        if self._is_staged_by(target.framework):
            return self._call_traced(target.framework, tree)
        crossing = set(tree.arrays)
        others = [leaf for i, leaf in enumerate(tree.leaves) if i not in crossing]
        bridged = BridgedArguments(self._names(tree), arrays, others, self.home, self.options)
        rebuilt: Rebuilt = {}
        given = tree.with_arrays(bridged.arrays, rebuilt)
        containers = BridgedContainers(rebuilt.values(), zip(arrays, bridged.arrays, strict=True))
        try:
            with reporting_writes(self.name, bridged.uncopied if self._keeps_writes else ()):
                result = self.fn(*given["args"], **given["kwargs"])
                bridged.leave()
        finally:
            containers.leave(lambda value: self._leave(value, target))
        result, sharding = self._leave(result, target), target.framework.sharding
        sharded = next(filter(sharding.is_sharded, arrays), None) if sharding else None
        return sharding.beside(result, sharded) if sharding and sharded is not None else result

    def _tree(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Tree:
        return Tree("", {"args": args, "kwargs": kwargs}, open_container, self._crosses)

    def _names(self, tree: Tree) -> list[str]:
        return [f"{self.name}: {label}" for label in _labels(tree)]

    def _leave(self, value: Result, target: Target) -> Result:
        options = Options() if target.framework is self.home else self.options
        with StreamScope(None, [target.framework]) as scope:
            tree = Tree(f"{self.name}: the result", value, open_container)
            return convert_tree(tree, target, options, scope)

    def _call_traced(self, caller: Framework, tree: Tree) -> Result:
        labels, arrays = _labels(tree), tree.release_arrays()
        call = TracedFunction(self.name, self.fn, tree, self.options, self._precompiled)
        own = list(filter(is_array, tree.leaves))
        flat = FlatFunction(
            self.name, call, self.home, self.options, labels, call.returns, own, call.differentiate
        )
        assert caller.tracing is not None
        return call.returns.rebuild(caller.tracing.call_bridged(flat, arrays))

    @functools.cached_property
    def _precompiled(self) -> Precompiled | None:
        differentiation = self.home.differentiation
        return differentiation.precompiled(self.name, self.fn) if differentiation else None

    def _crosses(self, leaf: Argument) -> bool:
        if not is_array(leaf):
            return False
        framework = _framework(leaf)
        return framework is not self.home or isinstance(leaf, View) or is_borrowed(leaf, framework)

    def _host_target(self, caller: Framework, like: Array) -> Target:
        """What `_target` gives for a call that went the native way."""
        if caller is self.home:
            return Target(caller)
        name, place = caller.receiver.locate(like) or ("cpu", None)
        return Target(caller if caller.has_arrays else framework_named("tvm"), name, place)

    def _target(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Target:
        """As for a kernel's outputs: the first array's framework, and its device."""
        arrays = filter(is_array, Tree("", (args, kwargs), open_container).leaves)
        first = max(arrays, key=lambda array: (is_traced(array), _framework(array).precedence))
        framework = _framework(first)
        if framework is self.home:
            return Target(framework)
        with naming_errors(self.name), StreamScope() as scope:
            name, place = framework.receiver.locate(first) or (
                str(read(first, framework, scope).device),
                None,
            )
        return Target(framework if framework.has_arrays else framework_named("tvm"), name, place)


def _framework(array: Array) -> Framework:
    return checked_framework("an argument", array)
