"""`Kernel`: a TVM function that takes any framework's arrays."""

import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from dlhub._arrays.framework import Framework
from dlhub._arrays.reading import is_traced
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base import html, tracers
from dlhub._base.aliases import Argument, Array, FrameworkLike, Result, StreamLike
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._base.options import check_flag
from dlhub._exchange.report import Plan
from dlhub._exchange.saved_writes import reporting_writes
from dlhub._exchange.targets import Target
from dlhub._kernels.arguments import Invocation, arrays_in, assign
from dlhub._kernels.call import Call
from dlhub._kernels.callers import caller_of
from dlhub._kernels.contract import Contract
from dlhub._kernels.core import GradientRule, KernelCore
from dlhub._kernels.program import Program
from dlhub._kernels.results import convert_result
from dlhub._kernels.rules import LocalRule, rebound
from dlhub._kernels.scripts import script_of
from dlhub._signatures.signature import Signature

Rule = TypeVar("Rule", bound=Callable[..., Any])

_ROLES = {"": "read", "out": "written", "inout": "updated in place"}

# Every kernel that is alive, by its key.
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
        return planned(self, self._invocation(*args, **named)).explain()

    def script(self, /, *args: Argument, gradient: bool = False, **named: Argument) -> str:
        """The TVMScript that the same call would run. With no arguments, on the default device.

        With `gradient` it is that of the derived gradient: for the arguments that require one, or
        for every float array if none does.
        """
        invocation = self._invocation(*args, **named) if args or named else None
        gradient = bool(check_flag("gradient", gradient, optional=False))
        return script_of(self._core, invocation, gradient=gradient)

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
        self._check_takes_rule()
        self._set_rule(rebound(rule, self, stand_in_for(self)))
        return rule

    def specialize(self, /, *args: Argument, **named: Argument) -> "Kernel":
        """The ordinary kernel that a generic one has for these arguments. Any other is its own."""
        return self

    def _check_takes_rule(self) -> None:
        if self.signature is None:
            raise ArgumentError(
                f"{self._core.name} has no signature, so its inputs and outputs aren't known. "
                "Add one: dlhub.kernel(function, 'x: f32[n], out y: f32[n]')"
            )

    def _set_rule(self, rule: GradientRule | None) -> None:
        self._core.set_rule(rule)
        KERNELS[self._core.key] = self if rule is None else stand_in_for(self)

    def _twin(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        twin._launchers = self._launchers
        return twin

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
        if caller := caller_of(args, named):
            return caller.call(self, args, named)
        if self._core.shortcut and (result := self._core.shortcut(args, named)) is not None:
            return result
        invocation = self._invocation(*args, **named)
        for array, framework in arrays_in(invocation):
            tracing = framework.tracing
            if tracing and not isinstance(array, View) and tracing.is_traced(array):
                return tracing.call_kernel(self, invocation)
        return planned(self, invocation).run()

    def _call_watched(self, /, *args: Argument, **named: Argument) -> Result:
        """Where the native call goes if it might write a tensor that autograd has saved."""
        if not any(map(is_traced, args)):
            with reporting_writes(self._core.name, args):
                result = self._try_unwatched(*args, **named)
            if result is not NotImplemented:
                return result
        return self._call_planned(*args, **named)

    def _convert_result(self, result: Result, framework: Framework | None, like: Array) -> Result:
        """Where the native call goes with a result that it can't hand over as it lies."""
        framework = framework or framework_named("numpy")
        with StreamScope(None, [framework], launches=True) as scope:
            return convert_result(self._core.name, result, Target.like(framework, like), scope)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle's rule. See dlhub/_pickles.py."""
        rule = state["rule"]
        self._set_rule(rule.restore(stand_in_for(self)) if isinstance(rule, LocalRule) else rule)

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


def planned(kernel: Kernel, invocation: Invocation) -> Call:
    """The plan of a call that nothing traces. That of a sharded one is its framework's own."""
    for array, framework in arrays_in(invocation):
        if framework.sharding and framework.sharding.is_sharded(array):
            return cast(Call, framework.sharding.plan_call(kernel, invocation))
    return Call(invocation)


def stand_in_for(kernel: Kernel) -> Kernel:
    """The same kernel as another object, for graphs and rules to hold.

    JAX caches a function's graph for as long as the function lives. If that graph held the very
    kernel that was given to `jax.jit`, neither would ever be freed.
    """
    core = core_of(kernel)
    if not isinstance(core.stand_in, Kernel):
        core.stand_in = KERNELS[core.key] = kernel._twin()
    return core.stand_in
