"""The ordinary kernels behind a generic one."""

import ast
from collections.abc import Callable, Sequence

from dlhub._base.aliases import Argument, Array, Gradient
from dlhub._base.limits import MAX_VARIANTS
from dlhub._base.locks import compiler_lock
from dlhub._kernels.core import GradientRule
from dlhub._kernels.generic.captures import Capture, captures_of
from dlhub._kernels.generic.forms import Form, NeedsValues
from dlhub._kernels.generic.template import Template
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.rules import checked_gradients
from dlhub._signatures.signature import Kind, Parameter, Signature


class Variants:
    """One kernel for each form. Each is traced once, and past the limit the oldest goes."""

    def __init__(self, template: Template, on_drop: Callable[[], None]) -> None:
        self._template, self._on_drop = template, on_drop
        self._kernels: dict[Form, Kernel] = {}
        self._needs: dict[Form, frozenset[str]] = {}  # what each can't be traced without
        self._rule: GradientRule | None = None
        self.captures: list[Capture] = []  # native calls are reading it

    def drop_stale(self) -> None:
        """Forget every variant if a name that the function reads has been given another value."""
        if not any(map(Capture.is_rebound, self.captures)):
            return
        with compiler_lock:
            if any(map(Capture.has_changed, self.captures)):
                self._kernels.clear()
                self._needs.clear()
                self._on_drop()
            self.captures[:] = captures_of(self._template.function)

    def for_call(self, form: Form, values: Callable[[], Sequence[Argument]]) -> tuple[Form, Kernel]:
        """The variant for a call, and its form, in which what the function needs is static."""
        while True:
            if form not in self._needs:
                try:
                    return form, self[form]
                except NeedsValues as needed:
                    with compiler_lock:
                        if len(self._needs) >= 4 * MAX_VARIANTS:
                            self._needs.clear()
                        self._needs[form] = needed.names
                        self.captures[:] = captures_of(self._template.function)
            form = form.with_values(self._needs.get(form, ()), values())

    def __getitem__(self, form: Form) -> Kernel:
        self.drop_stale()
        if (kernel := self._kernels.get(form)) is not None:
            return kernel
        with compiler_lock:
            if form not in self._kernels:
                kernel = self._template.trace(self._template, form)
                self.captures[:] = captures_of(self._template.function)
                core_of(kernel).origin = ["variant", self._template.name, form.encoded()]
                self._give_rule(form, kernel)
                if len(self._kernels) == MAX_VARIANTS:
                    del self._kernels[next(iter(self._kernels))]
                    self._on_drop()
                self._kernels[form] = kernel
            return self._kernels[form]

    def set_rule(self, rule: GradientRule | None) -> None:
        with compiler_lock:
            self._rule = rule
            for form, kernel in self._kernels.items():
                self._give_rule(form, kernel)

    def _give_rule(self, form: Form, kernel: Kernel) -> None:
        if self._rule is not None:
            kernel.defvjp(VariantRule(self._template.name, self._rule, form))


class VariantRule:
    """A generic kernel's rule, which sees the static arguments too, for one of its variants."""

    def __init__(self, name: str, rule: GradientRule, form: Form) -> None:
        self._name, self.__wrapped__, self._items = name, rule, form.items
        named = (Parameter(i, Kind.ANY) if isinstance(i, str) else i for i in form.items)
        self._signature = Signature(tuple(named))

    def __call__(
        self, inputs: Sequence[Argument], outputs: Sequence[Array], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        given = iter(inputs)
        values = (ast.literal_eval(i) if isinstance(i, str) else next(given) for i in self._items)
        found = self.__wrapped__(tuple(values), outputs, grads)
        pairs = zip(self._items, checked_gradients(self._name, self._signature, found), strict=True)
        return [gradient for item, gradient in pairs if not isinstance(item, str)]
