"""The program that `jit` builds from operators: its symbols, its checks and its PrimFunc."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from dlhub._base.dtypes import DType
from dlhub._compiler.arithmetic.building import steps_of
from dlhub._compiler.ops.context import Context
from dlhub._compiler.ops.loops import assign, for_each
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Tensor, compute, static
from dlhub._compiler.ops.sizes import Sizes, condition_text
from dlhub._compiler.signatures.names import Names
from dlhub._compiler.tir.expressions import same, substituted
from dlhub._compiler.tir.nodes import find
from dlhub._compiler.tir.rewrites import refusal, starting_with, with_block_parts
from dlhub._compiler.tracing.authors import Unsupported, running_line
from dlhub._compiler.tracing.broadcasts import unshared
from dlhub._compiler.tracing.symbols import Symbols
from dlhub._kernels.generic.forms import NeedsValues
from dlhub._signatures.signature import ANY_SIZE, Kind, Parameter, Signature


class CheckingContext(Context):
    """One trace of a kernel, which gathers the checks of its sizes."""

    def __init__(self, kernel: str, sizes: Sequence[Scalar]) -> None:
        super().__init__(Sizes(), "result")
        self._kernel, self._checks = kernel, dict[str, tirx.Stmt]()
        for size in sizes:
            self.sizes.add(size)

    def check(self, condition: Scalar, needed: str) -> None:
        if not find(condition, ir.Var):
            raise Unsupported(f"it needs {needed}", "Pass arrays of sizes that fit")
        text = condition_text(self.sizes.simplified(condition))
        message = (
            f"{self._kernel} is refused{running_line()}: it needs {needed} ({text}). "
            "Pass arrays of sizes that fit"
        )
        self._checks.setdefault(text, refusal(condition, message))

    def refuse(self, case: str, remedy: str) -> NoReturn:
        raise Unsupported(f"it can't be compiled {case}", remedy)

    def with_checks(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """`function` starting with the checks, under the kernel's name."""
        function = starting_with(list(self._checks.values()), function)
        return function.with_attr("global_symbol", self._kernel)


class KernelContext(CheckingContext):
    """One trace for `jit`. `inputs` has a placeholder or a variable for each of its parameters.

    With `python_floats`, its float scalars are float64, whatever the parameters say.
    """

    def __init__(self, kernel: str, parameters: Signature, *, python_floats: bool) -> None:
        if python_floats:
            parameters = Signature(tuple(map(_in_float64, parameters)))
        self._symbols = Symbols(parameters)
        self.inputs = [self._symbols.of(parameter) for parameter in parameters]
        super().__init__(kernel, self._symbols.sizes)
        self.arguments: dict[int, int] = {}  # the position of each traced argument, by its id
        self.sums: dict[Hashable, Tensor] = {}  # so that `x.mean()` and `x.var()` share theirs
        self.late_reads: set[tuple[int, int]] = set()  # see `KernelCore`
        self._written: set[int] = set()
        self.needed: set[str] = set()  # kept too, as C code may swallow the exception
        scalars = [each for each in self.inputs if isinstance(each, ir.Var)]
        self._variables = {*self._symbols.sizes, *scalars}

    def note_write(self, array: object) -> None:
        self._written |= self.arguments.keys() & {id(array)}

    def note_read(self, array: object) -> None:
        """Of any array. Only the `arguments` count."""
        if id(array) in self.arguments:
            earlier = (self.arguments[each] for each in self._written if each != id(array))
            self.late_reads.update((self.arguments[id(array)], each) for each in earlier)

    def decide(self, condition: Scalar) -> bool:
        """A condition's truth in every call. If it varies, its variables are made static."""
        if not any("float" in str(each.ty) for each in find(condition, ir.Var, tirx.Cast)):
            if self.sizes.proves(condition):
                return True
            if self.sizes.proves(tirx.Not(condition)):
                return False
        return self.make_static(condition)

    def make_static(self, *values: Scalar) -> NoReturn:
        """End this trace, for another in which the variables of `values` are numbers."""
        variables = self._variables.intersection(find(list(values), ir.Var))
        if not variables:
            raise Unsupported("it needs a number that is known only in a call", "Use np.where")
        self.needed |= {name for each in variables for name in self._symbols.names_in(each)}
        raise NeedsValues(self.needed)

    def make_static_if_free_of_data(self, tensor: Tensor) -> None:
        """As `make_static`, if a tensor is computed from sizes and scalars alone."""
        steps = steps_of([tensor])
        if not any(isinstance(step, te.PlaceholderOp) for step in steps):
            parts = [[step.body, step.output(0).shape] for step in steps]
            if self._variables.intersection(find(parts, ir.Var)):
                self.make_static(*parts)

    def are_alike(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors are computed in the same way, and so are equal in every call."""
        if a.same_as(b):
            return True
        if not all(isinstance(x.op, te.ComputeOp) for x in (a, b)) or not same(a.shape, b.shape):
            return False
        reads = list(zip(a.op.input_tensors, b.op.input_tensors, strict=False))
        axes = {new.var: old.var for old, new in zip(a.op.axis, b.op.axis, strict=True)}
        tensors = {new.op: old for old, new in reads}
        moved = tvm_ffi.structural_map(b.op.body, (te.Tensor, lambda x: tensors.get(x.op, x)))
        return same(a.op.body, substituted(moved, axes)) and all(self.are_alike(*r) for r in reads)

    def function(self, outputs: Sequence[Tensor], updates: Mapping[int, Tensor]) -> tirx.PrimFunc:
        """It takes the inputs and then `outputs`, and at its end writes `updates` to the inputs."""
        for length in (n for x in outputs for n in x.shape):
            if static(length) is None and Names().size(length) == ANY_SIZE:
                self.make_static(length)  # no signature could say how much to allocate
        results = [compute(x.shape, x, "result") for x in (*outputs, *updates.values())]
        function = te.create_prim_func([*self.inputs, *unshared(results)])
        if updates:
            function = _written_back(function, list(updates))
        return self.with_checks(function)


def arguments_behind(tensor: Tensor) -> list[str]:
    """The names of the arrays that a tensor is computed from."""
    return [str(step.name) for step in steps_of([tensor]) if isinstance(step, te.PlaceholderOp)]


def _in_float64(parameter: Parameter) -> Parameter:
    is_float = parameter.kind is Kind.SCALAR and parameter.is_float
    return replace(parameter, dtype=DType("float64")) if is_float else parameter


def _written_back(function: tirx.PrimFunc, positions: list[int]) -> tirx.PrimFunc:
    """Its last parameters become temporaries, which are copied to those at `positions`."""
    parameters, root = list(function.params), function.body
    kept, values = parameters[: -len(positions)], parameters[-len(positions) :]

    def copy(position: int, new: tirx.Var) -> tirx.Stmt:
        return for_each(new.ty.shape, lambda *i: assign(kept[position], i, tirx.BufferLoad(new, i)))

    body = tirx.stmt_seq(root.block.body, *map(copy, positions, values))
    buffers = [*root.block.alloc_buffers, *values]
    block = with_block_parts(root.block, body=body, alloc_buffers=buffers)
    realized = s_tir.SBlockRealize(root.iter_values, root.predicate, block)
    return tirx.PrimFunc(kept, realized, function.ret_type, function.attrs)
