"""From a function that is written as NumPy, and one form of call, to an ordinary kernel."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.interrupts import keeping_interrupts
from dlhub._compiler.arithmetic.building import Hook, as_written, hooked
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.targets import refusing_deep_nests
from dlhub._compiler.tracing import check_dtypes, kernel_of
from dlhub._compiler.tracing.authors import Unsupported, explained
from dlhub._compiler.tracing.context import KernelContext
from dlhub._kernels.core import KernelCore
from dlhub._kernels.generic.forms import Form, NeedsValues
from dlhub._kernels.generic.template import Template
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.models.structure import Node, Placeholder, describe
from dlhub._signatures.signature import Kind, Parameter
from dlhub.xp._array import Array, ValuesNeeded
from dlhub.xp._calls import NumpyCalls
from dlhub.xp._current import tracing
from dlhub.xp._dispatch import KEEP_THE_SHAPE, Dispatching
from dlhub.xp._hooks import BUFFERS, LITERALS, PATTERNS, hooks, rebound
from dlhub.xp._indexing import Masked
from dlhub.xp._numbers import number
from dlhub.xp._operands import as_array, loaded, stored

# The functions that give traced arrays, and whether NumPy's own arrays take traced indices.
# If Python needs the values of what the first make, the next attempt leaves more of them to NumPy.
_ATTEMPTS: tuple[tuple[dict[str, Any], bool], ...] = (
    (BUFFERS | PATTERNS, False),
    (BUFFERS | PATTERNS | LITERALS, True),
    (BUFFERS | PATTERNS, True),
    (BUFFERS, True),
    ({}, True),
)
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
_AS_NUMPY = "It must be a function that NumPy could run on arrays of these types"


class _Traced(NamedTuple):
    function: Any  # a PrimFunc
    callees: list[KernelCore]
    structure: Node  # that of the results
    late_reads: list[tuple[int, int]]


def trace(template: Template, form: Form, *, options: CompileOptions, copy: bool | None) -> Kernel:
    """Run the template's function on traced arrays for one form of call, and read the result."""
    check_dtypes(template.name, form)
    failures: list[ArgumentError] = []
    for creating, lookups in _ATTEMPTS:
        used: set[str] = set()
        try:
            replaced = hooks(creating, used, lookups=lookups)
            traced = _traced(template, form, replaced, lookups=lookups)
        except ArgumentError as error:
            failures.append(error)
            if lookups and not used:
                break
        else:
            kernel = kernel_of(traced.function, traced.callees, form, options, copy)
            core = core_of(kernel)
            core.restructure, core.late_reads = _restructuring(traced.structure), traced.late_reads
            return kernel
    # An attempt may have come past where the first needed values, to a fault of the user's.
    raise next(
        (each for each in failures[:3] if not isinstance(each.__cause__, ValuesNeeded)), failures[0]
    )


def _traced(template: Template, form: Form, replaced: list[Hook], *, lookups: bool) -> _Traced:
    ctx = KernelContext(template.name, form.inputs, python_floats=template.signature is None)
    calls = NumpyCalls(ctx)
    originals = {(owner, name): getattr(owner, name) for owner, name, _ in replaced}
    try:
        with tracing(ctx), as_written(), keeping_interrupts(), refusing_deep_nests(template.name):
            inputs = list(map(_stand_in, form.inputs, ctx.inputs))
            before = {i: x.tensor for i, x in enumerate(inputs) if isinstance(x, Array)}
            ctx.arguments = {id(inputs[i]): i for i in before}
            given = iter(inputs)
            values = [
                ast.literal_eval(i) if isinstance(i, str) else next(given) for i in form.items
            ]
            count = len(values) - len(form.keywords)
            named = dict(zip(form.keywords, values[count:], strict=True))
            with hooked(replaced), calls.taking():
                own = rebound(template.function, originals) if lookups else template.function
                result = own(*values[:count], **named)
            results: list[Array] = []
            structure = describe(template.name, _with_placeholders(result, results))
            outputs = [
                stored(x, _NARROWED.get(x.dtype.name) if form.narrows else None) for x in results
            ]
            ctx.arguments = {}  # the function has read all that it will
            written = {i: inputs[i] for i, old in before.items() if inputs[i].tensor is not old}
            if not (results or written):
                raise Unsupported("it returns no array, and writes none", "Return its result")
            function = ctx.function(outputs, {i: stored(x) for i, x in written.items()})
    except Exception as error:
        if not ctx.needed:
            call = ", ".join(map(str, form.items))
            raise explained(template.name, call, error, _AS_NUMPY) from error
    if ctx.needed:
        raise NeedsValues(ctx.needed)
    return _Traced(function, calls.callees, structure, sorted(ctx.late_reads))


def _stand_in(parameter: Parameter, value: Any) -> Any:
    return number(value) if parameter.kind is Kind.SCALAR else loaded(value)


def _with_placeholders(result: Any, arrays: list[Array]) -> Any:
    """The result with its arrays and numbers taken out, and added to `arrays`."""
    if isinstance(result, Masked):
        problem = f"it returns x[mask]{result.line}, whose shape depends on the mask's values"
        raise Unsupported(problem, KEEP_THE_SHAPE)
    if isinstance(result, Dispatching | np.ndarray | np.generic | int | float):
        arrays.append(as_array(result))
        return Placeholder(len(arrays) - 1)
    if result is None or isinstance(result, str):
        return result
    if isinstance(result, tuple | list):
        parts = [_with_placeholders(each, arrays) for each in result]
        return getattr(type(result), "_make", type(result))(parts)
    if isinstance(result, dict) and all(type(key) in (int, str) for key in result):
        return {key: _with_placeholders(each, arrays) for key, each in result.items()}
    raise Unsupported(
        f"it returns a {type_name(result)}", "Return arrays, or tuples, lists or dicts of them"
    )


def _restructuring(structure: Node) -> Callable[[Any], Any] | None:
    """None where a kernel's own way of returning gives this structure."""
    is_flat = all(child.kind == "array" for child in structure.children)
    is_tuple = structure.kind == "tuple" and is_flat and len(structure.children) > 1
    if is_tuple or structure.kind == "array" or structure == Node("constant"):
        return None
    return lambda flat: structure.build(flat if isinstance(flat, tuple) else (flat,))
