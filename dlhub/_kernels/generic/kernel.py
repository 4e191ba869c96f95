"""`GenericKernel`: a `Kernel` whose calls go to the variant for their dtypes and ranks."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Self

from dlhub._arrays.registry import framework_of
from dlhub._base.aliases import Argument, Result
from dlhub._base.devices import Device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError
from dlhub._base.limits import MAX_VARIANTS
from dlhub._exchange.report import Plan
from dlhub._exchange.targets import resolve_target
from dlhub._kernels.callers import caller_of
from dlhub._kernels.core import GradientRule
from dlhub._kernels.generic.forms import DeclaredForms, Form, InferredForms
from dlhub._kernels.generic.routes import (
    OPTIONS,
    Route,
    call_key,
    has_static_float,
    is_native,
    is_same,
    route_to,
)
from dlhub._kernels.generic.template import Template
from dlhub._kernels.generic.variants import Variants
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.program import Build, Program
from dlhub._signatures.signature import inputs_of, outputs_of

_MAX_ROUTES, _MAX_KEYS = 2 * MAX_VARIANTS, 16 * MAX_VARIANTS


class GenericProgram(Program):
    """In place of code, which only the variants have."""

    def __init__(self, name: str) -> None:
        self.name, self.devices = name, None

    def build(self, device: Device) -> Build:
        raise unspecialised(self.name)


class GenericKernel(Kernel):
    """A kernel that is made from a Python function, of te tensors or of arrays."""

    __qualname__: str

    def __init__(self, template: Template) -> None:
        name, function, signature = template.name, template.function, template.signature
        super().__init__(GenericProgram(name), signature)
        self._template = template
        self._forms = (
            InferredForms(name, function, is_numpy=template.is_numpy)
            if signature is None
            else DeclaredForms(self._core, template.by_name)
        )
        self._routes = routes = list[Route]()  # native calls are reading it
        self._known = known = dict[Hashable, Route]()

        def forget() -> None:
            routes.clear()
            known.clear()

        self._variants = Variants(template, forget)
        self._captures = self._variants.captures
        for attribute in ("__module__", "__qualname__", "__doc__"):
            setattr(self, attribute, getattr(function, attribute, None))
        self.__signature__ = inspect.signature(function)

    def specialize(self, /, *args: Argument, **named: Argument) -> Kernel:
        return self._route(args, named)[0].variant

    def explain(self, /, *args: Argument, **named: Argument) -> Plan:
        route, values = self._route(args, named)
        plan: Plan = route.call(route.variant.explain, values)
        return plan

    def script(self, /, *args: Argument, gradient: bool = False, **named: Argument) -> str:
        route, values = self._route(args, named)
        return str(route.call(functools.partial(route.variant.script, gradient=gradient), values))

    def _call_planned(self, /, *args: Argument, **named: Argument) -> Result:
        if caller := caller_of(args, named):
            return caller.call(self, args, named)
        route, values = self._route(args, named)
        results = route.call(route.variant, values)
        restructure = core_of(route.variant).restructure
        return restructure(results) if restructure else results

    def _route(
        self, args: tuple[Argument, ...], named: dict[str, Argument]
    ) -> tuple[Route, tuple[Argument, ...]]:
        """The way to a call's variant, and the call's values."""
        values, keywords = (*args, *named.values()), tuple(named)
        self._variants.drop_stale()
        try:
            key = call_key(values, keywords)
            return self._known[key], values
        except KeyError:
            pass
        except (AttributeError, TypeError, RuntimeError):  # as for symbolic sizes
            key = None
        if (cast := self._autocast(values, keywords)) is not values:
            values, key = cast, None
        route, is_lasting = self._new_route(values, keywords)
        # A key leaves out a float's value.
        if key is not None and is_lasting and not has_static_float(route):
            if len(self._known) >= _MAX_KEYS:
                self._known.clear()
            self._known[key] = route
        return route, values

    def _new_route(
        self, values: tuple[Argument, ...], keywords: tuple[str, ...]
    ) -> tuple[Route, bool]:
        """The route, and whether it holds whatever a framework's settings become."""
        call, is_inferred = _as_call(values, keywords), self.signature is None
        bound = functools.partial(self._forms.bind, *call)
        form, variant = self._variants.for_call(self._forms.form(*call), bound)
        if self._template.is_numpy and _must_narrow(variant, values, keywords):
            form, variant = self._variants.for_call(replace(form, narrows=True), bound)
        assert variant.signature is not None
        route = route_to(variant, form, self._forms.bind, values, keywords, is_inferred=is_inferred)
        takes_form = [p.kind for p in form.inputs] == [p.kind for p in inputs_of(variant.signature)]
        if (
            takes_form
            and not form.narrows
            and is_native(route)
            and not any(is_same(route, each) for each in self._routes)
        ):
            del self._routes[: 1 - _MAX_ROUTES]
            self._routes.append(route)
        return route, not form.narrows

    def _autocast(
        self, values: tuple[Argument, ...], keywords: tuple[str, ...]
    ) -> tuple[Argument, ...]:
        """Mixed precision gives arrays that share a dtype variable different dtypes."""
        if self.signature is None:
            return values
        bound, cast = self._forms.bind(*_as_call(values, keywords)), dict[int, Argument]()
        for variable in {each.dtype for each in self.signature if isinstance(each.dtype, str)}:
            pairs = zip(self.signature, bound, strict=True)
            arrays = [v for each, v in pairs if each.dtype == variable and framework_of(v)]
            if arrays and (framework := framework_of(arrays[0])) and framework.tracing:
                changes = zip(arrays, framework.tracing.autocast(arrays), strict=True)
                cast |= {id(old): new for old, new in changes if new is not old}
        return tuple(cast.get(id(value), value) for value in values) if cast else values

    def _check_takes_rule(self) -> None:
        """Its variants have signatures, though it may have none."""

    def _set_rule(self, rule: GradientRule | None) -> None:
        super()._set_rule(rule)
        self._variants.set_rule(rule)

    def _twin(self) -> Self:
        twin = super()._twin()
        twin._routes, twin._captures = self._routes, self._captures
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        if self._core.rule is None:  # else it is the very kernel that was pickled
            super().__setstate__(state)

    @property
    def _call_text(self) -> str:
        return str(self.__signature__) if self.signature is None else super()._call_text


GenericKernel._restore_native_call()


def variant_of(kernel: GenericKernel, form: Form) -> Kernel:
    return kernel._variants[form]


def called_as_python(
    kernel: GenericKernel, args: tuple[Argument, ...], named: dict[str, Argument]
) -> Result:
    """Its function's own result, for the traced values of another function in its language."""
    template = kernel._template
    if template.signature is None:
        return template.function(*args, **named)
    names = [parameter.name for parameter in template.signature]
    values = dict(zip(names, kernel._forms.bind(args, named), strict=True))
    function = template.function
    return function(**values) if template.by_name else function(*values.values())


def variant_for(
    kernel: GenericKernel,
    args: tuple[Argument, ...],
    named: dict[str, Argument],
    described: Callable[[Argument], Argument],
) -> tuple[Kernel, tuple[Argument, ...]]:
    """The variant for a traced call, and its arguments.

    `described` gives an `ArrayType` or a `Symbolic` for a traced value, and any other as it is.
    """
    call = tuple(map(described, args)), {name: described(each) for name, each in named.items()}
    bound = functools.partial(kernel._forms.bind, *call)
    form, variant = kernel._variants.for_call(kernel._forms.form(*call), bound)
    pairs = zip(form.items, kernel._forms.bind(args, named), strict=True)
    return variant, tuple(value for item, value in pairs if not isinstance(item, str))


def unspecialised(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} is generic, so it has code only for given arguments. "
        f"Pass {name}.specialize(*arguments)"
    )


def _must_narrow(variant: Kernel, values: tuple[Argument, ...], keywords: tuple[str, ...]) -> bool:
    """Whether a result has 64 bits, and goes to a framework that has no such dtype just now."""
    assert variant.signature is not None
    to = dict(zip(reversed(keywords), reversed(values), strict=False)).get("to")
    frameworks = map(framework_of, values) if to is None else [resolve_target(to).framework]
    dtypes = [each.dtype for each in outputs_of(variant.signature) if isinstance(each.dtype, DType)]
    return any(each.receiver.narrowed(dtype) for each in frameworks if each for dtype in dtypes)


def _as_call(
    values: tuple[Argument, ...], keywords: tuple[str, ...]
) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
    """The arguments that are the function's."""
    count = len(values) - len(keywords)
    named = zip(keywords, values[count:], strict=True)
    return values[:count], {name: value for name, value in named if name not in OPTIONS}
