"""From a function that is written as NumPy, and one form of call, to an ordinary kernel."""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.interrupts import keeping_interrupts
from dlhub._compiler.arithmetic.building import as_written, hooked
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.ops import elementwise
from dlhub._compiler.ops.shapes import Tensor
from dlhub._compiler.targets import refusing_deep_nests
from dlhub._compiler.tracing import check_dtypes, kernel_of
from dlhub._compiler.tracing.authors import Unsupported, explained
from dlhub._compiler.tracing.context import KernelContext
from dlhub._kernels.generic.forms import Form, NeedsValues
from dlhub._kernels.generic.template import Template
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.models.structure import Node, Placeholder, describe
from dlhub._signatures.signature import Kind, Parameter
from dlhub.xp import _creation, _dtypes
from dlhub.xp._array import Array
from dlhub.xp._current import context, tracing
from dlhub.xp._dispatch import Dispatching
from dlhub.xp._numbers import number
from dlhub.xp._operands import as_array, is_traced

# NumPy hands a call over only to an array among its arguments, and these functions have none. So
# they are replaced while the function runs, for its own calls on its own thread.
_CONVERSIONS: dict[str, Any] = {
    **dict.fromkeys(("asarray", "asanyarray", "ascontiguousarray"), _creation.asarray),
    "array": _creation.array,
}
_BUFFERS = {"empty": _creation.zeros} | {
    n: getattr(_creation, n) for n in ("zeros", "ones", "full")
}
_PATTERNS = {n: getattr(_creation, n) for n in ("arange", "linspace", "eye", "identity", "tri")}
# If Python needs the values of what they make, the next attempt leaves more of them to NumPy.
_ATTEMPTS: tuple[dict[str, Any], ...] = (_BUFFERS | _PATTERNS, _BUFFERS, {})
_LIBRARIES = sys.stdlib_module_names | {"dlhub", "jax", "numpy", "scipy", "torch", "tvm", "tvm_ffi"}
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
_AS_NUMPY = "It must be a function that NumPy could run on arrays of these types"


def trace(template: Template, form: Form, *, options: CompileOptions, copy: bool | None) -> Kernel:
    """Run the template's function on traced arrays for one form of call, and read the result."""
    check_dtypes(template.name, form)
    failures: list[ArgumentError] = []
    for replaced in _ATTEMPTS:
        used: set[str] = set()
        try:
            function, structure = _traced(template, form, replaced, used)
        except ArgumentError as error:
            failures.append(error)
            if not used:
                break
        else:
            kernel = kernel_of(function, form, options, copy)
            core_of(kernel).restructure = _restructuring(structure)
            return kernel
    raise failures[0]


def _traced(
    template: Template, form: Form, replaced: Mapping[str, Any], used: set[str]
) -> tuple[Any, Node]:
    """The PrimFunc, and the structure of its results. `used` gets the replacements that ran."""
    ctx = KernelContext(template.name, form.inputs, python_floats=template.signature is None)
    hooks = [(np, name, functools.partial(_converting, own)) for name, own in _CONVERSIONS.items()]
    hooks += [(np, name, functools.partial(_creating, used, own)) for name, own in replaced.items()]
    try:
        with tracing(ctx), as_written(), keeping_interrupts(), refusing_deep_nests(template.name):
            inputs = list(map(_stand_in, form.inputs, ctx.inputs))
            before = {i: x.tensor for i, x in enumerate(inputs) if isinstance(x, Array)}
            given = iter(inputs)
            values = [
                ast.literal_eval(i) if isinstance(i, str) else next(given) for i in form.items
            ]
            count = len(values) - len(form.keywords)
            named = dict(zip(form.keywords, values[count:], strict=True))
            with hooked(hooks):
                result = template.function(*values[:count], **named)
            results: list[Array] = []
            structure = describe(template.name, _with_placeholders(result, results))
            written = {i: inputs[i] for i, old in before.items() if inputs[i].tensor is not old}
            if not (results or written):
                raise Unsupported("it returns no array, and writes none", "Return its result")
            outputs = [_stored(x, narrows=form.narrows) for x in results]
            function = ctx.function(outputs, {i: _stored(x) for i, x in written.items()})
    except Exception as error:
        if not ctx.needed:
            call = ", ".join(map(str, form.items))
            raise explained(template.name, call, error, _AS_NUMPY) from error
    if ctx.needed:
        raise NeedsValues(ctx.needed)
    return function, structure


def _stand_in(parameter: Parameter, value: Any) -> Any:
    if parameter.kind is Kind.SCALAR:
        return number(value)
    dtype = _dtypes.checked(str(parameter.dtype))
    return Array(
        elementwise.astype(context(), value, _dtypes.held(dtype)), dtype, is_row_major=True
    )


def _stored(x: Array, *, narrows: bool = False) -> Tensor:
    name = x.dtype.name
    return elementwise.astype(context(), x.tensor, _NARROWED.get(name, name) if narrows else name)


def _with_placeholders(result: Any, arrays: list[Array]) -> Any:
    """The result with its arrays and numbers taken out, and added to `arrays`."""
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


def _converting(own: Callable[..., Any], original: Any, *args: Any, **named: Any) -> Any:
    is_taken = bool(args) and is_traced(args[0]) and _is_authors_call(own, args, named)
    return (own if is_taken else original)(*args, **named)


def _creating(
    used: set[str], own: Callable[..., Any], original: Any, *args: Any, **named: Any
) -> Any:
    if not _is_authors_call(own, args, named):
        return original(*args, **named)
    used.add(own.__name__)
    return own(*args, **named)


def _is_authors_call(own: Callable[..., Any], args: Any, named: Any) -> bool:
    """Whether the caller of a replaced function is no library, and `own` takes its arguments."""
    caller = sys._getframe(3)  # past this, the replacement and `hooked`'s dispatch
    if str(caller.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        return False
    try:
        inspect.signature(own).bind(*args, **named)
    except TypeError:
        return False
    return True
