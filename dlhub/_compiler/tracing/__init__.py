"""From a generic kernel's function and one form of call to an ordinary kernel."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import ir, te, tirx

from dlhub._base.dtypes import BCOMPLEX, COMPLEX, DType
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.interrupts import keeping_interrupts
from dlhub._compiler.arithmetic.building import as_written, hooked
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.read import read
from dlhub._compiler.targets import refusing_deep_nests
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.dtypes import is_narrow_float
from dlhub._compiler.tir.rewrites import refusal, with_statements
from dlhub._compiler.tracing import operators, scans, sharing
from dlhub._compiler.tracing.authors import explained
from dlhub._compiler.tracing.calls import TeCalls
from dlhub._compiler.tracing.context import CheckingContext
from dlhub._compiler.tracing.cuts import composed_rule, sources_of
from dlhub._compiler.tracing.decisions import Decisions
from dlhub._compiler.tracing.inlining import inlined
from dlhub._compiler.tracing.precision import with_precision
from dlhub._compiler.tracing.reductions import check_reductions
from dlhub._compiler.tracing.symbols import Symbols
from dlhub._compiler.transforms.identities import with_identities
from dlhub._kernels.core import KernelCore
from dlhub._kernels.generic.forms import Form
from dlhub._kernels.generic.template import Template
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._signatures.signature import Access, Signature


def trace(template: Template, form: Form, *, options: CompileOptions, copy: bool | None) -> Kernel:
    """Run the template's function on placeholders for one form of call, and read the result."""
    try:
        function, callees = _traced(template, form)
    except ArgumentError as error:
        # Only the function knows whether it takes a 0-d array as a tensor or as a number.
        if template.signature is not None or (other := form.with_scalars()) == form:
            raise
        try:
            (function, callees), form = _traced(template, other), other
        except ArgumentError:
            raise error from error.__cause__
    return kernel_of(function, callees, form, options, copy)


def kernel_of(
    traced: tirx.PrimFunc,
    callees: Sequence[KernelCore],
    form: Form,
    options: CompileOptions,
    copy: bool | None,
) -> Kernel:
    """The kernel for a traced function, which takes the form's inputs and then its outputs."""
    function = inlined(traced, sources_of(callees)) if callees else traced
    inputs = list(form.inputs)
    outputs = tuple(range(len(inputs), len(function.params)))
    program, declared, _ = read(function, options, outputs=outputs)
    # An argument that is overwritten whole is still the caller's to give.
    updated = {i for i, each in enumerate(inputs) if tuple(declared)[i].is_written}
    declared = Signature(
        tuple(
            replace(p, access=Access.INOUT) if i in updated else p for i, p in enumerate(declared)
        )
    )
    program.filled -= updated
    symbols = Symbols(form.inputs)
    parameters = [replace(p, shape=tuple(map(symbols.written_out, p.shape))) for p in declared]
    for position, given in enumerate(inputs):
        layout = given.strides or parameters[position].strides
        parameters[position] = replace(parameters[position], default=given.default, strides=layout)
    if any(given.strides for given in inputs):
        layouts = (replace(a, strides=b.strides) for a, b in zip(declared, parameters, strict=True))
        program, _, _ = read(function, options, signature=Signature(tuple(layouts)), outputs=())
    pairs = enumerate(zip(inputs, parameters, strict=False))
    program.python_floats = frozenset(i for i, (old, new) in pairs if old.dtype != new.dtype)
    kernel = Kernel(program, Signature(tuple(parameters)), copy=copy)
    if rule := composed_rule(core_of(kernel), traced, callees):
        kernel.defvjp(rule)
    return kernel


def check_dtypes(name: str, form: Form) -> None:
    for given in form.inputs:
        if isinstance(given.dtype, DType) and given.dtype.code in (COMPLEX, BCOMPLEX):
            raise ArgumentError(
                f"{name}: {given.name} must have a dtype that TVM computes in, got {given.dtype}. "
                "Pass its real and imaginary parts"
            )


def _traced(template: Template, form: Form) -> tuple[tirx.PrimFunc, list[KernelCore]]:
    name, symbols = template.name, Symbols(form.inputs)
    check_dtypes(name, form)
    values = [ast.literal_eval(i) if isinstance(i, str) else symbols.of(i) for i in form.items]
    inputs = [v for v, item in zip(values, form.items, strict=True) if not isinstance(item, str)]
    count = len(values) - len(form.keywords)
    named = dict(zip(form.keywords, values[count:], strict=True))
    is_inferred, sizes = template.signature is None, symbols.sizes
    scalars = [each for each in inputs if isinstance(each, ir.Var)]
    decisions = Decisions(sizes, scalars, sizes_differ=is_inferred)
    hooks = [
        *operators.hooks(symbols.is_size),
        *decisions.hooks(),
        *scans.hooks(),
        *sharing.hooks(),
    ]
    calls = TeCalls(ctx := CheckingContext(name, sizes))
    with _explaining(template, form), as_written(), hooked(hooks), calls.taking():
        result = template.function(*values[:count], **named)
    results: list[IrNode] = (
        list(result) if isinstance(result, tuple | list) and result else [result]
    )
    for each in results:
        if not isinstance(each, te.Tensor):
            raise ArgumentError(
                f"{name} must return a te tensor or a tuple of them, got {type_name(each)}. "
                "Make one with te.compute(shape, ...)"
            )
    check_reductions(name, results, [*sizes, *scalars], sizes if is_inferred else ())
    tensors = list(inputs)
    for each in results:
        if any(map(each.same_as, tensors)):  # an output needs a buffer of its own
            each = _copy(each, f"{each.op.name}_copy")
        # What is rounded to a narrow output is first computed whole, in float32.
        tensors.append(_copy(each, each.op.name) if is_narrow_float(str(each.dtype)) else each)
    with _explaining(template, form), as_written():
        function = te.create_prim_func(tensors)
    with refusing_deep_nests(name):
        function = with_precision(with_identities(function), scalars if is_inferred else (), sizes)
    return ctx.with_checks(_assuming(name, decisions.assumed, function)), calls.callees


def _copy(tensor: IrNode, name: str) -> IrNode:
    return te.compute(tensor.shape, lambda *index: tensor(*index), name)


def _assuming(name: str, conditions: list[Expr], function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A generic kernel gives a variant only calls that meet them, but `specialize` hands it out."""
    message = (
        f"{name}: it was traced for sizes that differ from each other and from 1, and branches on "
        "that, got others. Specialize the generic kernel for these"
    )
    checks = [refusal(condition, message) for condition in conditions]
    return with_statements(function, lambda rest: [*checks, *rest]) if checks else function


@contextlib.contextmanager
def _explaining(template: Template, form: Form) -> Iterator[None]:
    try:
        with keeping_interrupts():
            yield
    except Exception as error:
        raise explained(template.name, ", ".join(map(str, form.items)), error) from error
