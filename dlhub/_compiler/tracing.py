"""From a generic kernel's function and one form of call to an ordinary kernel."""

import ast
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm import te, tirx

from dlhub._base.aliases import Argument
from dlhub._base.dtypes import BCOMPLEX, COMPLEX, DType
from dlhub._base.errors import ArgumentError, type_name
from dlhub._compiler.analysis.aliases import Expr, IrNode
from dlhub._compiler.analysis.nodes import buffers_in, dtype_of
from dlhub._compiler.gradients.derivatives import in_float32
from dlhub._compiler.gradients.expressions import is_constant, working_dtype
from dlhub._compiler.read import read
from dlhub.kernels._derivations import NotDerivableError
from dlhub.kernels._generic._forms import Form
from dlhub.kernels._generic._template import Template
from dlhub.kernels._kernel import Kernel
from dlhub.kernels._signature import ANY_SIZE, Axes, Dimension, Kind, Parameter, Signature
from dlhub.kernels._sizes import OPERATORS, Arithmetic, variables

_OPERATORS = OPERATORS | {"min": tirx.Min, "max": tirx.Max}
# What Python, NumPy and TVM say when an expression is taken for a number.
_AS_NUMBER = re.compile(
    r"interpreted as an integer|real number, not|Cannot use and / or / not|non-int of type|"
    r"no callable \w+ method|unsupported operand type|types of integer divisions|"
    r"indices must be integers|has no attribute 'value'|doesn't define __\w+__"
)
_SYMBOLIC = (
    "Sizes and floats are symbolic while it is traced, so Python can't count or branch on them. "
    "Use te.reduce_axis for a loop, te.if_then_else for a branch and size.astype(dtype) for "
    "arithmetic; or make the value static, with a literal size in the signature or an int argument"
)
_OF_TENSORS = (
    "It gets te tensors and must return te tensors. For a function of arrays, use dlhub.bridge"
)


def trace(template: Template, form: Form, *, copy: bool | None, **options: Any) -> Kernel:
    """`options` are those of `read`."""
    try:
        function = _traced(template, form)
    except ArgumentError as error:
        # Only the function knows whether it takes a 0-d array as a tensor or as a number.
        if template.signature is not None or (other := form.with_scalars()) == form:
            raise
        try:
            function, form = _traced(template, other), other
        except ArgumentError:
            raise error from error.__cause__
    inputs = list(form.inputs)
    outputs = tuple(range(len(inputs), len(function.params)))
    program, declared, _ = read(function, signature=None, outputs=outputs, **options)
    formulas = _Symbols(form.inputs).formulas
    parameters = [replace(p, shape=tuple(_with(formulas, s) for s in p.shape)) for p in declared]
    for position, given in enumerate(inputs):
        layout = given.strides or parameters[position].strides
        parameters[position] = replace(parameters[position], default=given.default, strides=layout)
    signature, widened = Signature(tuple(parameters)), _without_halves(function, outputs)
    if widened is not function or any(given.strides for given in inputs):
        _, plain, _ = read(widened, signature=None, outputs=outputs, **options)
        layouts = (replace(a, strides=b.strides) for a, b in zip(plain, signature, strict=True))
        program, _, _ = read(widened, signature=Signature(tuple(layouts)), outputs=(), **options)
    return Kernel(program, signature, copy=copy)


def _with(formulas: dict[str, Arithmetic], size: Any) -> Any:
    if isinstance(size, Arithmetic):
        return replace(size, left=_with(formulas, size.left), right=_with(formulas, size.right))
    return formulas.get(size, size)


def _without_halves(function: tirx.PrimFunc, outputs: tuple[int, ...]) -> tirx.PrimFunc:
    if all(working_dtype(dtype) == dtype for dtype in map(dtype_of, buffers_in(function))):
        return function
    try:
        return in_float32(function, outputs)
    except NotDerivableError:  # a scan or an extern call, which stays as it is written
        return function


def _traced(template: Template, form: Form) -> tirx.PrimFunc:
    name, symbols = template.name, _Symbols(form.inputs)
    for each in form.inputs:
        if isinstance(each.dtype, DType) and each.dtype.code in (COMPLEX, BCOMPLEX):
            raise ArgumentError(
                f"{name}: {each.name} must have a dtype that TVM computes in, got {each.dtype}. "
                "Pass its real and imaginary parts"
            )
    values = [ast.literal_eval(i) if isinstance(i, str) else symbols.of(i) for i in form.items]
    inputs = [v for v, item in zip(values, form.items, strict=True) if not isinstance(item, str)]
    count = len(values) - len(form.keywords)
    named = dict(zip(form.keywords, values[count:], strict=True))
    result = _explained(template, form, lambda: template.function(*values[:count], **named))
    results = list(result) if isinstance(result, tuple | list) and result else [result]
    for each in results:
        if not isinstance(each, te.Tensor):
            raise ArgumentError(
                f"{name} must return a te tensor or a tuple of them, got {type_name(each)}. "
                "Make one with te.compute(shape, ...)"
            )
    _check_reductions(name, results)
    tensors = list(inputs)
    for each in results:  # an output needs a buffer of its own
        tensors.append(_copy(each) if any(each.same_as(other) for other in tensors) else each)
    function = _explained(template, form, lambda: te.create_prim_func(tensors))
    return function.with_attr("global_symbol", name)


def _check_reductions(name: str, results: list[IrNode]) -> None:
    """`te.create_prim_func` silently drops a reduction's condition and its first value."""
    pending, seen = [each.op for each in results], set()
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        pending += [each.op for each in step.input_tensors]
        body = step.body[0] if isinstance(step, te.ComputeOp) else None
        if isinstance(body, te.Reduce) and (body.init or not is_constant(body.condition, 1)):
            raise ArgumentError(
                f"{name}: TVM ignores where= and init= in a reduction, got one in {step.name}. "
                "Reduce over te.if_then_else(condition, value, 0), and add a first value afterwards"
            )


def _copy(tensor: IrNode) -> IrNode:
    return te.compute(tensor.shape, lambda *index: tensor(*index), f"{tensor.op.name}_copy")


def _explained(template: Template, form: Form, step: Callable[[], Argument]) -> Argument:
    """What `step` gives. An error in it says where the author's code was, and what to change."""
    try:
        return step()
    except Exception as error:
        libraries = tuple(str(Path(each).parent) for each in (tvm.__file__, __file__))
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.endswith((".py", ">")) and not frame.filename.startswith(libraries)
            if frame.lineno and "tvm_ffi" not in frame.filename
        ]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        line = f", in `{frames[-1].line}`" if frames and frames[-1].line else ""
        problem = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        raise ArgumentError(
            f"{template.name} raised {type_name(error)}{place}{line}, when it was traced for "
            f"({', '.join(map(str, form.items))}): {problem}. "
            f"{_SYMBOLIC if _AS_NUMBER.search(str(error)) else _OF_TENSORS}"
        ) from error


class _Symbols:
    """The te variable for each name of a signature."""

    def __init__(self, inputs: Signature) -> None:
        scalars = (each for each in inputs if each.kind is Kind.SCALAR)
        self._variables = {each.name: te.var(each.name, str(each.dtype)) for each in scalars}
        sizes = dict.fromkeys(size for each in inputs for size in each.shape)
        known = {*self._variables, *sizes}
        # TVM can't work n out from 2*n, so such a size gets a variable of its own.
        unsolved = [s for s in sizes if isinstance(s, Arithmetic) and {*variables(s)} - known]
        self.formulas = {f"size_of_formula{i}": size for i, size in enumerate(unsolved)}

    def of(self, parameter: Parameter) -> IrNode:
        if parameter.kind is Kind.SCALAR:
            return self._variables[parameter.name]
        names: dict[Dimension, str] = {size: name for name, size in self.formulas.items()}
        shape = [self._size(names.get(size, size)) for size in parameter.shape]
        return te.placeholder(shape, str(parameter.dtype), parameter.name)

    def _size(self, size: Dimension) -> Expr:
        assert not isinstance(size, Axes)
        if isinstance(size, Arithmetic):
            return _OPERATORS[size.operator](self._size(size.left), self._size(size.right))
        if isinstance(size, int):
            return tirx.const(size, "int64")
        if size == ANY_SIZE:
            return te.var("size", "int64")
        return self._variables.setdefault(size, te.var(size, "int64"))
