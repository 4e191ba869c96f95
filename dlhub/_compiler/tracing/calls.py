"""The kernels that a traced function calls: their arguments, their sizes and their source."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NoReturn

from tvm import ir, tirx

from dlhub._base.aliases import Argument, Result
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError
from dlhub._compiler.analysis.linear import coefficients
from dlhub._compiler.analysis.polynomials import polynomial
from dlhub._compiler.arithmetic.building import dtype_of_operand, unhooked
from dlhub._compiler.ops import scalars
from dlhub._compiler.ops.context import Context
from dlhub._compiler.ops.shapes import Tensor, count, is_tensor, same, size, static
from dlhub._compiler.ops.sizes import condition_text
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import replaced, substituted, wide
from dlhub._compiler.tir.nodes import (
    dtype_of,
    find,
    is_buffer,
    is_element,
    is_float,
    structural_key,
)
from dlhub._compiler.tir_program import TirProgram
from dlhub._compiler.tracing.authors import Unsupported
from dlhub._compiler.tracing.inlining import Written, marked, variables_of
from dlhub._kernels.arguments import OMITTED, assign, is_loose_array
from dlhub._kernels.callers import CALLER, Symbolic
from dlhub._kernels.core import KernelCore
from dlhub._kernels.generic.kernel import GenericKernel, called_as_python, variant_for
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.values import checked_value
from dlhub._signatures.binding import ArrayType, Bindings
from dlhub._signatures.signature import Access, Kind, Parameter

_APART = "Call the two kernels one after the other"


class Calls(abc.ABC):
    """Those of one trace. A subclass says how its language's values stand for TVM's."""

    is_numpy: bool

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.callees: list[KernelCore] = []  # by the number in each call's marker

    @abc.abstractmethod
    def is_traced(self, value: Argument) -> bool: ...

    @abc.abstractmethod
    def lowered(self, value: Argument) -> Tensor | Expr:
        """An array as a tensor of its own dtype, or a traced number as an expression."""

    @abc.abstractmethod
    def lifted(self, tensor: Tensor, target: Argument) -> Argument:
        """What the callee wrote. `target` is the argument that it wrote to, or `OMITTED`."""

    @abc.abstractmethod
    def make_static(self, *values: Expr) -> None:
        """End this trace, for one in which these are numbers. It returns if there can be none."""

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """Within this, a kernel that is given traced values comes here."""
        token = CALLER.set(self)
        try:
            yield
        finally:
            CALLER.reset(token)

    def call(
        self, kernel: Kernel, args: tuple[Argument, ...], named: dict[str, Argument]
    ) -> Result:
        named = {name: value for name, value in named.items() if name != "copy"}
        is_plain = core_of(kernel).rule is None
        if (
            is_plain
            and isinstance(kernel, GenericKernel)
            and kernel._template.is_numpy == self.is_numpy
        ):
            return called_as_python(kernel, args, named)
        traced = [self.lowered(v) for v in (*args, *named.values()) if self.is_traced(v)]
        try:
            with unhooked():
                return self._call(kernel, args, named, named.pop("out", None))
        except ArgumentError as error:
            # Sizes that can't be seen to fit may do so as numbers, or else show why not.
            self.make_static(*(n for x in traced if is_tensor(x) for n in x.shape))
            problem, _, remedy = str(error).rpartition(". ")
            raise Unsupported(problem, remedy) from error

    def _call(
        self, kernel: Kernel, args: tuple[Argument, ...], named: dict[str, Argument], out: Argument
    ) -> Result:
        if isinstance(kernel, GenericKernel):
            described = functools.partial(self._described, tells_apart=kernel.signature is None)
            kernel, args = variant_for(kernel, args, named, described)
            named = {}
        core = core_of(kernel)
        function = _source_of(core)
        assert core.signature is not None
        given, parameters = assign(core.name, core.signature, args, named, out), [*core.signature]
        values = [self._argument(core, *pair) for pair in zip(parameters, given, strict=True)]
        sizes = self._sizes(core, values)
        written = [i for i, parameter in enumerate(parameters) if parameter.is_written]
        if not (self.is_numpy or all(map(core.contract.is_returned, written))):
            raise Unsupported(f"{core.name} updates an argument, and no te tensor changes", _APART)
        for i in written:
            values[i] = self._written(core, i, values[i], sizes)
        for buffer, value in zip(function.params, values, strict=True):
            sizes |= _layout(buffer, value.shape) if is_buffer(buffer) else {}
        variables = variables_of(function)[len(values) :]
        values += [scalars.cast(sizes[each], dtype_of(each)) for each in variables]
        self.callees.append(core)
        tensors = marked(core.name, len(self.callees) - 1, values)
        new = {i: self.lifted(x, given[i]) for i, x in zip(written, tensors, strict=True)}
        results = tuple(value for i, value in new.items() if core.contract.is_returned(i))
        flat = results[0] if len(results) == 1 else results or None
        return core.restructure(flat) if core.restructure else flat

    def _described(self, value: Argument, *, tells_apart: bool) -> Argument:
        """A traced value as a generic kernel reads it. `_sizes` checks what this lets pass."""

        if not self.is_traced(value):
            return value
        x = self.lowered(value)
        return (self._type_of if is_tensor(x) else self._symbolic)(x, tells_apart=tells_apart)

    def _type_of(self, x: Tensor, *, tells_apart: bool) -> ArrayType:
        shape = (self._symbolic(wide(n), tells_apart=tells_apart) for n in x.shape)
        return ArrayType(DType(str(x.dtype)), tuple(shape))

    def _symbolic(self, number: Expr, *, tells_apart: bool) -> Symbolic | int:
        number = number if is_float(number) else self._ctx.sizes.simplified(number)
        if (known := static(number)) is not None:
            return known
        text, needed = condition_text(number), functools.partial(self._needed, number)
        return Symbolic(
            text, needed, structural_key(number) if tells_apart else None, is_float(number)
        )

    def _needed(self, number: Expr) -> NoReturn:
        self.make_static(number)
        raise Unsupported(
            f"the kernel that it calls needs {condition_text(number)} as a number",
            "Make that static, with a literal size in the signature or an int argument",
        )

    def _argument(self, core: KernelCore, parameter: Parameter, value: Argument) -> Argument:
        """A tensor or an expression of the parameter's type, or `OMITTED`."""
        if value is OMITTED:
            return value
        subject, dtype = f"{core.name}: {parameter.name}", str(parameter.dtype)
        if parameter.kind is Kind.ARRAY:
            is_array = self.is_traced(value) or is_loose_array(value)
            if is_tensor(x := self.lowered(value) if is_array or self.is_numpy else None):
                return x
            raise ArgumentError(f"{subject} must be {parameter.type_text}. Pass an array")
        if not self.is_traced(value):
            return scalars.cast(checked_value(core.name, parameter, value), dtype)
        if is_tensor(x := self.lowered(value)) or any(map(is_element, find(x, ir.Call))):
            raise ArgumentError(
                f"{subject} must be a number, got an array's values. Declare it as an array"
            )
        if is_float(x) and not parameter.is_float:
            raise ArgumentError(
                f"{subject} must be a scalar of type {dtype}, got a float. Pass an int"
            )
        if not parameter.is_float and dtype_of(x) != dtype:
            self._ctx.require(same(wide(x.astype(dtype)), wide(x)), f"{subject} to fit in {dtype}")
        return scalars.cast(x, dtype)

    def _sizes(self, core: KernelCore, values: Sequence[Argument]) -> dict[Expr, Expr]:
        """What the arguments make of the callee's integers. Each call checks that they agree."""
        function, bindings = _source_of(core), Bindings(core.name)
        sizes: dict[Expr, Expr] = {}
        lengths: list[tuple[Expr, Expr, Parameter]] = []
        for variable, parameter, x in zip(
            function.params, core.signature or (), values, strict=True
        ):
            if is_tensor(x):
                given = self._type_of(x, tells_apart=False)
                if bindings.bind_array(parameter, given) != given.dtype:
                    raise ArgumentError(f"{core.name}: {parameter.name} is packed. {_APART}")
                pairs = zip(variable.ty.shape, x.shape, strict=True)
                lengths += [(own, wide(n), parameter) for own, n in pairs]
            elif x is not OMITTED and not is_float(x):
                sizes[variable] = wide(x)
        for own, length, parameter in sorted(
            lengths, key=lambda each: not isinstance(each[0], ir.Var)
        ):
            for variable in dict.fromkeys(find(own, ir.Var)).keys() - sizes.keys():
                sizes[variable] = self._solved(variable, own, length)
                if dtype_of(variable) == "int32":
                    self._ctx.require(length < 2**31, f"sizes that {core.name}'s int32 can hold")
            needed = f"{core.name}'s {parameter.name} to be {parameter.type_text}"
            self._ctx.require(same(self._value(own, sizes), length), needed)
        return sizes

    def _solved(self, variable: Expr, formula: Expr, length: Expr) -> Expr:
        """The value at which a formula such as `2 * n + 1` is `length`."""
        new = ir.Var("unknown", "int64")
        if len(set(find(formula, ir.Var))) == 1:
            form = polynomial(self._value(formula, {variable: new}))
            if step := (coefficients(form, [new]) or {}).get(new):
                return self._ctx.sizes.simplified((length - form.constant) // step.expression)
        raise ArgumentError(f"no argument fixes the size {variable.name} by itself. {_APART}")

    def _value(self, formula: Expr, sizes: dict[Expr, Expr]) -> Expr:
        """A size of the callee's in the caller's terms, computed in 64 bits."""
        stand_ins = {x: ir.Var(x.name, "int64") for x in find(formula, ir.Var)}
        widened = replaced(wide(formula), [(wide(old), new) for old, new in stand_ins.items()])
        values = {new: sizes[old] for old, new in stand_ins.items()}
        return self._ctx.sizes.simplified(substituted(widened, values))

    def _written(
        self, core: KernelCore, position: int, given: Argument, sizes: dict[Expr, Expr]
    ) -> Written:
        buffer, parameter = _source_of(core).params[position], core.contract.parameter(position)
        dtype = dtype_of(buffer)
        is_filled = parameter.access is Access.OUT and position in core.program.filled
        if given is not OMITTED:
            return Written(list(given.shape), dtype, None if is_filled else given)
        if not sizes.keys() >= set(find(buffer.ty.shape, ir.Var)):
            raise ArgumentError(
                f"{core.name}: no input fixes the shape of {parameter.name}. Pass it as out="
            )
        shape = [self._value(n, sizes) for n in buffer.ty.shape]
        for n in shape:
            self._ctx.require(n >= 0, f"inputs that give {core.name}'s {parameter.name} a shape")
        return Written(shape, dtype, None if is_filled else scalars.cast(0, dtype))


class TeCalls(Calls):
    """Those of a te function, whose values are TVM's own. Its tensors never change."""

    is_numpy = False

    def is_traced(self, value: Argument) -> bool:
        return is_tensor(value) or bool(dtype_of_operand(value))

    def lowered(self, value: Argument) -> Tensor | Expr:
        if not self.is_traced(value):
            raise Unsupported(
                "it gives a kernel an array that is no te tensor", "Pass it as an argument"
            )
        return value if is_tensor(value) else tirx.convert(value)

    def lifted(self, tensor: Tensor, target: Argument) -> Tensor:
        return tensor

    def make_static(self, *values: Expr) -> None:
        """A te kernel's variants are chosen by the call alone."""


def _source_of(core: KernelCore) -> tirx.PrimFunc:
    program = core.program
    if not isinstance(program, TirProgram):
        problem = "was compiled already, so dlhub has no source of it to take in"
    elif program.devices == {"cuda"} and program.options.target is None:
        problem = "is scheduled for a GPU, so it can't be part of another kernel"
    elif any(p.kind not in (Kind.ARRAY, Kind.SCALAR) for p in core.signature or ()):
        problem = "takes more than arrays and numbers"
    elif not any(p.is_written for p in core.signature or ()):
        problem = "writes no array"
    elif find(program.function.body, tirx.Return):
        problem = "has a return statement, which would end its caller too"
    else:
        return program.function
    raise Unsupported(f"{core.name} {problem}", _APART)


def _layout(buffer: Expr, shape: Sequence[Expr]) -> dict[Expr, Expr]:
    """The values of its strides and its offset, where those are variables. It is row-major."""
    strides = [count(list(map(wide, shape))[axis + 1 :]) for axis in range(len(shape))]
    pairs = [*zip(buffer.ty.strides, strides, strict=False), (buffer.ty.elem_offset, size(0))]
    sizes = set(find(buffer.ty.shape, ir.Var))
    return {own: value for own, value in pairs if isinstance(own, ir.Var) and own not in sizes}
