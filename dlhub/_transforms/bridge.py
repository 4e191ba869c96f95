"""`bridge`: a function of one framework, called with another's arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from dlhub._arrays.capabilities import CallingConvention
from dlhub._arrays.framework import Framework
from dlhub._arrays.reading import checked_framework, is_traced, read
from dlhub._arrays.registry import framework_named, framework_of, frameworks_offering
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base import tracers
from dlhub._base.aliases import Argument, Array, FrameworkLike, Result
from dlhub._base.errors import ArgumentError, naming_errors, type_name
from dlhub._base.options import Options, checked_options
from dlhub._exchange.containers import open_container
from dlhub._exchange.convert import convert_tree
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree, is_array
from dlhub._transforms.bridged_arguments import BridgedArguments, is_borrowed
from dlhub._transforms.flat_function import FlatFunction
from dlhub._transforms.templates import ResultTemplate, Template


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
        fn: Any callable. Its arguments and results may be nested in lists, tuples and dicts.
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
    name = getattr(fn, "__name__", type_name(fn))
    options = checked_options(copy, readonly, None, None, narrow)
    crossing = _Bridge(name, fn, resolve_target(framework).framework, options)

    @functools.wraps(fn, updated=())
    def bridged(*args: Argument, **kwargs: Argument) -> Result:
        try:
            return tracers.call_untraced(crossing.call, args, kwargs)
        except BaseException as error:
            if not kwargs and (callers := _possible_callers(args)):
                del args  # a traceback must not keep borrowed tensors
                for caller in callers:
                    caller.send_error(error)
            raise

    return bridged


def _possible_callers(args: tuple[Argument, ...]) -> list[CallingConvention]:
    """The conventions of the frameworks whose compiled code may have passed `args`."""
    return [
        framework.convention
        for framework in frameworks_offering("callbacks")
        if framework.convention and all(framework_of(a) is framework for a in args if is_array(a))
    ]


@dataclass(frozen=True)
class _Bridge:
    """A function of the framework `home`, and how other frameworks' arrays cross to it."""

    name: str
    fn: Callable[..., Result]
    home: Framework
    options: Options

    def call(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Result:
        for framework in frameworks_offering("callbacks"):
            if convention := framework.convention:
                convention.forget_error()
                args = tuple(map(convention.unpack_argument, args))
        arguments = {"args": args, "kwargs": kwargs}
        template, arrays = Template.split("", arguments, self._crosses)
        if not arrays:
            return self.fn(*args, **kwargs)
        # From ['args'][0] to args[0].
        labels = [name[2:].replace("']", "", 1) for name in template.names()]

        def run(entered: list[Array]) -> Result:
            given = template.fill(entered)
            return self.fn(*given["args"], **given["kwargs"])

        if traced := [array for array in arrays if is_traced(array)]:
            return self._call_traced(_framework(traced[0]), run, arrays, labels)
        target = self._target([*filter(is_array, Tree("", (args, kwargs), open_container).leaves)])
        names = [f"{self.name}: {label}" for label in labels]
        bridged = BridgedArguments(names, arrays, self.home, self.options)
        result = run(bridged.arrays)
        bridged.leave()
        options = Options() if target.framework is self.home else self.options
        with StreamScope(None, [target.framework]) as scope:
            return convert_tree(
                Tree(f"{self.name}: the result", result, open_container), target, options, scope
            )

    def _call_traced(
        self,
        caller: Framework,
        run: Callable[[list[Array]], Array],
        arrays: list[Array],
        labels: list[str],
    ) -> Result:
        returns = ResultTemplate(self.name)

        def function(entered: list[Array]) -> list[Array]:
            results = returns.flatten(run(entered))
            # Any other object may hide arrays, which the transform would lose.
            returns.allow_only(int | float | complex | str, "under a transform")
            return results

        flat = FlatFunction(self.name, function, self.home, self.options, labels, self.fn, returns)
        assert caller.tracing is not None
        return returns.rebuild(caller.tracing.call_bridged(flat, arrays))

    def _crosses(self, leaf: Argument) -> bool:
        if not is_array(leaf):
            return False
        framework = _framework(leaf)
        return framework is not self.home or isinstance(leaf, View) or is_borrowed(leaf, framework)

    def _target(self, arrays: list[Array]) -> Target:
        """As for a kernel's outputs: the first array's framework, and its device."""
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
