"""`Kernel`: a TVM function that takes any framework's arrays."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from dlhub import _native
from dlhub._arrays.framework import Framework
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base import html, tracers
from dlhub._base.aliases import Argument, Array, FrameworkLike, Result, StreamLike
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.ffi import ffi
from dlhub._base.options import check_flag
from dlhub._exchange.report import Plan
from dlhub._exchange.targets import Target
from dlhub.kernels._arguments import Invocation, arrays_in, assign
from dlhub.kernels._call import Call
from dlhub.kernels._contract import Contract
from dlhub.kernels._core import GradientRule, KernelCore
from dlhub.kernels._program import Program
from dlhub.kernels._results import convert_result
from dlhub.kernels._signature import Signature

Rule = TypeVar("Rule", bound=Callable[..., Any])

_ROLES = {"": "read", "out": "written", "inout": "updated in place"}

# Compiled graphs name a kernel by its key.
KERNELS: weakref.WeakValueDictionary[str, "Kernel"] = weakref.WeakValueDictionary()


class Kernel(_native.NativeKernel):
    """A checked TVM function. Made by `dlhub.kernel` or `dlhub.load`, and safe on many threads."""

    __module__ = "dlhub"

    def __init__(
        self,
        program: Program,
        signature: Signature | None,
        *,
        returned: tuple[int, ...] = (),
        written: frozenset[int] | None = None,
        align: int | None = None,
        strided: bool = False,
        copy: bool | None = None,
    ) -> None:
        ffi()
        contract = Contract(signature, returned, written, align, strided)
        self._core = KernelCore(program, contract, copy)
        self._launchers, self.__name__ = self._core.launchers, program.name
        KERNELS[self._core.key] = self

    @property
    def signature(self) -> Signature | None:
        """The parameters, or None if they aren't known. `str()` of it parses back."""
        return self._core.signature

    def __call__(self, /, *args: Argument, **named: Argument) -> Result:
        """`k(*args, out=None, to=None, copy=None, stream=None)` runs the kernel.

        Outputs that aren't given are allocated in the framework `to`, else in the arguments'.
        """
        # A call goes straight to the native slot. Only a tracer, or naming this method, comes here.
        return tracers.call_kernel(self, args, named)

    def explain(self, /, *args: Argument, **named: Argument) -> Plan:
        """What the same call would share and copy. The kernel is compiled but not run."""
        return Call(self._invocation(*args, **named)).explain()

    def script(self, /, *args: Argument, **named: Argument) -> str:
        """The TVMScript that the same call would run. With no arguments, on the default device."""
        is_call = bool(args or named)
        device = Call(self._invocation(*args, **named)).device if is_call else None
        return self._core.program.script(device or self._core.default_device)

    def defvjp(self, rule: Rule) -> Rule:
        """Give torch and JAX one gradient rule. Returns `rule`, so it can decorate.

        `rule(inputs, outputs, grads)` takes three tuples in the caller's framework, and returns one
        gradient, or None, for each input. It may call kernels, which gives higher derivatives.
        """
        if not callable(rule):
            raise ArgumentError(
                f"{self._core.name}: defvjp takes a function, got {type_name(rule)}. "
                "Pass rule(inputs, outputs, grads)"
            )
        if self.signature is None:
            raise ArgumentError(
                f"{self._core.name} has no signature, so its inputs and outputs aren't known. "
                "Add one: dlhub.kernel(function, 'x: f32[n], out y: f32[n]')"
            )
        self._set_rule(rule)
        return rule

    def _set_rule(self, rule: GradientRule | None) -> None:
        self._core.set_rule(rule)
        KERNELS[self._core.key] = self

    def _invocation(
        self,
        /,
        *args: Argument,
        out: Argument = None,
        to: FrameworkLike = None,
        copy: Argument = None,
        stream: StreamLike = None,
        **named: Argument,
    ) -> Invocation:
        values = assign(self._core.name, self.signature, args, named, out)
        return Invocation(self._core, values, to, check_flag("copy", copy), stream)

    def _call_planned(self, /, *args: Argument, **named: Argument) -> Result:
        """Where the native call goes when the arguments don't fit as they lie."""
        if self._core.shortcut and (result := self._core.shortcut(args, named)) is not None:
            return result
        invocation = self._invocation(*args, **named)
        for array, framework in arrays_in(invocation):
            tracing = framework.tracing
            if tracing and not isinstance(array, View) and tracing.is_traced(array):
                return tracing.call_kernel(self, invocation)
        return Call(invocation).run()

    def _convert_result(self, result: Result, framework: Framework | None, like: Array) -> Result:
        """Where the native call goes with a result that it can't hand over as it lies."""
        framework = framework or framework_named("numpy")
        with StreamScope(None, [framework], launches=True) as scope:
            return convert_result(self._core.name, result, Target.like(framework, like), scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            _unpickle,
            (self._core.program, self._core.contract, self._core.copy),
            {"rule": self._core.rule},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_rule(state["rule"])

    def __deepcopy__(self, memo: dict[int, object]) -> "Kernel":
        return self  # as for a function

    @property
    def _call_text(self) -> str:
        return f"({'...' if self.signature is None else self.signature})"

    def __repr__(self) -> str:
        return f"<dlhub.Kernel {self._core.name}{self._call_text}>"

    def _repr_html_(self) -> str:
        rows = [(str(each), _ROLES[each.access]) for each in self.signature or ()]
        return html.kernel(self._core.name, None if self.signature is None else rows)


Kernel._restore_native_call()


def core_of(kernel: Kernel) -> KernelCore:
    """What lies behind a kernel's public face."""
    return kernel._core


def _unpickle(program: Program, contract: Contract, copy: bool | None) -> Kernel:
    return Kernel(program, **vars(contract), copy=copy)
