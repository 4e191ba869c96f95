"""`bridge`: a function of one framework, called with another's arrays."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dlhub._arrays.adapter import Adapter
from dlhub._arrays.reading import framework_of, is_traced, read, reader_of
from dlhub._arrays.registry import adapter_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.errors import ArgumentError, naming_errors, type_name
from dlhub._base.options import Options, checked_options
from dlhub._exchange.convert import convert_tree
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree, is_array
from dlhub._transforms.bridged_arguments import BridgedArguments
from dlhub._transforms.callbacks import forget_last_error, is_borrowed, send_through_tvm, unpack
from dlhub._transforms.flat_function import FlatFunction
from dlhub._transforms.templates import ResultTemplate, Template
from dlhub.adapters._tracing import call_untraced


def bridge(
    fn: Callable[..., Any],
    framework: Any,
    *,
    copy: bool | None = None,
    readonly: bool = False,
    narrow: bool = False,
) -> Callable[..., Any]:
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
    crossing = _Bridge(name, fn, resolve_target(framework).adapter, options)

    @functools.wraps(fn, updated=())
    def bridged(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_untraced(crossing.call, args, kwargs)
        except BaseException as error:
            if not kwargs and _may_come_from_tvm(args):
                del args  # a traceback must not keep borrowed tensors
                send_through_tvm(error)
            raise

    return bridged


def _may_come_from_tvm(args: tuple[Any, ...]) -> bool:
    tvm = "tvm_ffi" in sys.modules and adapter_named("tvm")
    return bool(tvm) and all(framework_of(arg) is tvm for arg in args if is_array(arg))


@dataclass(frozen=True)
class _Bridge:
    name: str
    fn: Callable[..., Any]
    home: Adapter
    options: Options

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forget_last_error()
        arguments = {"args": tuple(map(unpack, args)), "kwargs": kwargs}
        skeleton, arrays = Template.split("", arguments, self._crosses)
        if not arrays:
            return self.fn(*arguments["args"], **kwargs)
        # From ['args'][0] to args[0].
        labels = [name[2:].replace("']", "", 1) for name in skeleton.names()]

        def run(entered: list[Any]) -> Any:
            given = skeleton.fill(entered)
            return self.fn(*given["args"], **given["kwargs"])

        if tracers := [array for array in arrays if is_traced(array)]:
            return self._call_traced(_framework(tracers[0]), run, arrays, labels)
        target = self._target([*filter(is_array, Tree("", (arguments["args"], kwargs)).leaves)])
        names = [f"{self.name}: {label}" for label in labels]
        guests = BridgedArguments(names, arrays, self.home, self.options)
        result = run(guests.arrays)
        guests.leave()
        options = Options() if target.adapter is self.home else self.options
        with StreamScope(None, [target.adapter]) as work:
            return convert_tree(Tree(f"{self.name}: the result", result), target, options, work)

    def _call_traced(
        self, caller: Adapter, run: Callable[[list[Any]], Any], arrays: list[Any], labels: list[str]
    ) -> Any:
        returns = ResultTemplate(self.name)

        def function(entered: list[Any]) -> list[Any]:
            results = returns.flatten(run(entered))
            # Any other object may hide arrays, which the transform would lose.
            returns.allow_only(int | float | complex | str, "under a transform")
            return results

        foreign = FlatFunction(
            self.name, function, self.home, self.options, labels, self.fn, returns
        )
        return returns.rebuild(caller._bridge_traced(foreign, arrays))

    def _crosses(self, leaf: Any) -> bool:
        return is_array(leaf) and (
            _framework(leaf) is not self.home or isinstance(leaf, View) or is_borrowed(leaf)
        )

    def _target(self, arrays: list[Any]) -> Target:
        """As for a kernel's outputs: the first array's framework, and its device."""
        first = max(arrays, key=lambda array: (is_traced(array), _framework(array)._precedence))
        adapter = _framework(first)
        if adapter is self.home:
            return Target(adapter)
        with naming_errors(self.name), StreamScope() as work:
            name, place = adapter._locate(first) or (str(read(first, adapter, work).device), None)
        return Target(adapter_named("tvm") if adapter.name == "dlpack" else adapter, name, place)


def _framework(array: Any) -> Adapter:
    return reader_of("an argument", array)
