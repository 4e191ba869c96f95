"""How dlhub's objects are pickled, and how the pickles of earlier releases are opened.

A pickle names only this module's public functions, and holds plain data and the user's own objects.
So every other module is free to change. Those functions may gain parameters, but must go on taking
what they take today: tests/kernels/libraries/released/ has pickles that call each of them.
"""

import copyreg
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import io
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any, NamedTuple, TypeAlias

from dlhub._api import jit
from dlhub._api import kernel as make_kernel
from dlhub._exchange.report import Plan, Step
from dlhub._kernels import rules
from dlhub._kernels.contract import Contract
from dlhub._kernels.derivations import Mode, NotDerivableError, Request, Source, Wiring
from dlhub._kernels.generic.kernel import GenericKernel
from dlhub._kernels.generic.template import Template
from dlhub._kernels.kernel import Kernel, core_of, stand_in_for
from dlhub._kernels.models.model import Model, model_parts, restore_model
from dlhub._kernels.program import Derivation, Gradients, Program
from dlhub._libraries.archive import Archive
from dlhub._libraries.library import Library
from dlhub._libraries.manifest import gradient_record, recorded_gradient
from dlhub._libraries.programs import ForeignProgram, SavedProgram
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.signature import Access, Axes, Kind, Parameter, Signature, Strides
from dlhub._signatures.sizes import Arithmetic
from dlhub._transforms.bridge import Bridged, bridge
from dlhub._transforms.pickling import is_importable, pickled_function

Reduced: TypeAlias = Any
"""What `__reduce__` gives: the function that makes an object again, and that one's arguments."""
Reducers: TypeAlias = Mapping[type, Callable[[Any], Reduced]]
Data: TypeAlias = Any


_MAX_RECEIVED = 32
# The generic kernels that were last unpickled, oldest first, each with what its pickle named.
_received: dict[object, "_Received"] = {}


class _Received(NamedTuple):
    """A generic kernel as it was unpickled."""

    kernel: Kernel
    rule: object
    named: dict[tuple[str, str], object]  # the globals in its pickle, by their modules and names

    def is_current(self) -> bool:
        """It isn't once a task has given it another rule, or has reloaded a module that it uses."""
        find = pickle.Unpickler(io.BytesIO()).find_class
        is_same = all(find(*place) is found for place, found in self.named.items())
        return is_same and core_of(self.kernel).rule is self.rule


# What pickles call.


def kernel(code: Data, contract: Data, copy: bool | None, gradients: Data) -> Kernel:
    program = _program(code)
    program.stored = tuple(map(_gradient, gradients))
    return Kernel(program, **contract, copy=copy)


def generic_kernel(function: Data, signature: Data, options: Data, name: str, key: str) -> Kernel:
    return _same_in_script(name, key) or make_kernel(function, signature, **options)


def shared_generic_kernel(
    make: Callable[..., Kernel], content: bytes, name: str, key: str, rule: bytes = b""
) -> Kernel:
    """`make` is a function like `generic_kernel`, and `content` the pickle of its first arguments.

    A worker gets it with each task. Equal ones give the same kernel, with its variants compiled.
    """
    if found := _same_in_script(name, key):
        return found
    identity = hashlib.sha256(content).digest(), hashlib.sha256(rule).digest(), key
    received = _received.pop(identity, None)
    if received is None or not received.is_current():
        made = make(*(unpickler := rules.Unpickler(content)).load(), name, key)
        named = unpickler.named
        if rule:
            made._set_rule((unpickler := rules.Unpickler(rule, stand_in_for(made))).load())
        received = _Received(made, core_of(made).rule, named | unpickler.named)
    _received[identity] = received
    for old in list(_received)[:-_MAX_RECEIVED]:
        _received.pop(old, None)
    return received.kernel


def jit_kernel(function: Data, signature: Data, options: Data, name: str, key: str) -> Kernel:
    target, copy = options["target"], options["copy"]
    return _same_in_script(name, key) or jit(
        function, signature=signature, target=target, copy=copy
    )


def imported(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{module}:{name}")


def local_rule(content: bytes) -> rules.LocalRule:
    return rules.LocalRule(content)


def model(flat: Kernel, structure: Data) -> Model:
    return restore_model(flat, structure)


def library(path: str, members: Data) -> Library:
    return Library(path, members)


def signature(text: str) -> Signature:
    return parse_signature(text)


def step(*fields: Data) -> Step:
    return Step(*fields)


def bridged(function: Data, framework: str, module: str | None, options: Data) -> object:
    return bridge(function, importlib.import_module(module) if module else framework, **options)


def torch_module() -> object:
    """An empty one, which pickle gives its state as it does any torch module."""
    return object.__new__(module_types()[0])


def torch_module_function(*parts: Data) -> object:
    return module_types()[1].from_parts(*parts)


def jax_function(skeleton: Data) -> object:
    return module_types()[2](skeleton)


def _program(code: Data) -> Program:
    if "library" in code:
        return ForeignProgram(code["name"], Archive.of(*code["library"]))
    archives = {device: Archive.of(*parts) for device, parts in code["libraries"].items()}
    return SavedProgram(code["name"], code["entry"], archives)


def _gradient(record: Data) -> tuple[Request, Derivation]:
    request, wiring, _ = recorded_gradient(record)
    return request, Derivation(
        record["code"] and _program(record["code"]), record["signature"], wiring
    )


def _same_in_script(name: str, key: str) -> Kernel | None:
    """The very kernel that was pickled, if it is a global of this process's script."""
    found = getattr(sys.modules.get("__main__"), name, None)
    return found if isinstance(found, Kernel) and core_of(found).key == key else None


# What makes them.


def _reduce_kernel(given: Kernel) -> Reduced:
    core = core_of(given)
    code = _code(core.program)
    try:
        gradients = core.gradients() if core.rule is None else ()
    except NotDerivableError:
        gradients = ()
    records = [
        gradient_record(request, derived.wiring, None)
        | {"sources": list(map(tuple, derived.wiring.sources)), "signature": derived.signature}
        | {"code": derived.program and _code(derived.program)}
        for request, derived in gradients
    ]
    return kernel, (code, vars(core.contract), core.copy, records), _rule_of(given)


def _code(program: Program) -> Data:
    saved = program.saved()
    if isinstance(saved, ForeignProgram):
        return {"name": saved.name, "library": saved.archive.parts}
    assert isinstance(saved, SavedProgram)
    libraries = {device: archive.parts for device, archive in saved.archives.items()}
    return {"name": saved.name, "entry": saved.key, "libraries": libraries}


def _rule_of(given: Kernel) -> Data:
    """It is the kernel's state, which is set once the kernel exists, since a rule may call that."""
    core = core_of(given)
    return {"rule": rules.picklable(core.rule, [given, core.stand_in or given])}


def _reduce_generic_kernel(given: GenericKernel) -> Reduced:
    """By its name, as a function is. Where that would not lead back to it, by value."""
    module, name, core = given.__module__, str(given.__qualname__), core_of(given)
    parts = name.split(".")
    found = functools.reduce(
        lambda at, part: getattr(at, part, None), parts, sys.modules.get(module)
    )
    if isinstance(found, Kernel) and core_of(found) is core and module != "__main__":
        return imported, (module, name)
    template, bound = given._template, given._template.trace.keywords
    keywords = bound["options"].spelled() | {"copy": bound["copy"]}
    make = jit_kernel if template.is_numpy else generic_kernel
    if (rule := rules.by_value(core.rule, [given, core.stand_in or given])) is not None:
        content = rules.ByValue((template.function, template.signature, keywords)).content()
        return shared_generic_kernel, (make, content, name, core.key, rule)
    made = rules.ByValue(template.function), template.signature, keywords
    return make, (*made, name, core.key), _rule_of(given)


def _reduce_bridged(given: Bridged) -> Reduced:
    if is_importable(given):  # it decorates its function, whose name is now its own
        return imported, (given.__module__, given.__qualname__)
    function, *rest = given._parts
    return bridged, (pickled_function(function), *rest)


_REDUCERS: Reducers = {
    Kernel: _reduce_kernel,
    GenericKernel: _reduce_generic_kernel,
    rules.LocalRule: lambda given: (local_rule, (given._content,)),
    Model: lambda given: (model, model_parts(given)),
    Library: lambda given: (library, (given._path, given._members)),
    Signature: lambda given: (signature, (str(given),)),
    Step: lambda given: (step, astuple(given)),
    Bridged: _reduce_bridged,
}
copyreg.dispatch_table.update(_REDUCERS)


@functools.cache
def module_types() -> tuple[Any, Any, Any]:
    """The classes behind `torch_module` and `jax_function`, which need both frameworks."""
    from dlhub.adapters._modules._jax_function import TorchApply
    from dlhub.adapters._modules._torch_module import FlatApply, JaxModule

    reducers: Reducers = {
        JaxModule: lambda given: (torch_module, (), given.__getstate__()),
        FlatApply: lambda given: (torch_module_function, given.parts()),
        TorchApply: lambda given: (jax_function, (given._skeleton.outline,)),
    }
    copyreg.dispatch_table.update(reducers)
    return JaxModule, FlatApply, TorchApply


# The migration. Pickles of format 1 named private modules, and held their classes' fields.


def _kernel_of_format_1(
    program: Program, contract: Contract, copy: bool | None, gradients: Gradients = ()
) -> Kernel:
    program.stored = gradients
    return Kernel(program, **vars(contract), copy=copy)


class _ForeignProgramOfFormat1(ForeignProgram):
    def __setstate__(self, fields: Data) -> None:
        super().__init__(fields["name"], fields["_archive"])


def _generic_kernel_of_format_1(template: Template, name: str, key: str) -> Kernel:
    options = template.trace.keywords  # these were `dlhub.kernel`'s own
    return generic_kernel(template.function, template.signature, options, name, key)


def _named(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


_FORMAT_1 = {
    "_plan": _named(Plan, Step),
    "kernels": {},
    "kernels._contract": _named(Contract),
    "kernels._derivations": _named(Mode, Request, Source, Wiring),
    "kernels._generic": {},
    "kernels._generic._kernel": {"_imported": imported, "_unpickle": _generic_kernel_of_format_1},
    "kernels._generic._template": _named(Template),
    "kernels._kernel": {"_unpickle": _kernel_of_format_1},
    "kernels._libraries": {},
    "kernels._libraries._archive": _named(Archive),
    "kernels._libraries._programs": _named(SavedProgram)
    | {"ForeignProgram": _ForeignProgramOfFormat1},
    "kernels._models": {},
    "kernels._models._model": {"restore_model": model},
    "kernels._program": _named(Derivation),
    "kernels._rules": _named(rules.LocalRule),
    "kernels._signature": _named(Access, Axes, Kind, Parameter, Signature, Strides),
    "kernels._sizes": _named(Arithmetic),
}


def _revive(name: str, contents: Mapping[str, Any]) -> None:
    """Importing such a module imports dlhub first, so it is there by the time that pickle looks."""
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, None, is_package=True)
    )
    vars(module).update(contents)
    sys.modules[name] = module


for _name, _contents in _FORMAT_1.items():
    _revive(f"dlhub.{_name}", _contents)
