"""A function as a list of stages, each of which computes one buffer whole from earlier ones."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.dtypes import working_dtype
from dlhub._compiler.tir.nodes import dtype_of
from dlhub._compiler.transforms.gradients.expressions import (
    INDEX,
    Guard,
    Loops,
    cast,
    index,
    is_constant,
    is_same,
    loads,
    substituted,
    variables,
)


class Reduction(enum.Enum):
    """How a stage joins the values that fall on one element: TIR's node, and its identity."""

    SUM = (tirx.Add, 0.0)
    PRODUCT = (tirx.Mul, 1.0)
    MAX = (tirx.Max, float("-inf"))
    MIN = (tirx.Min, float("inf"))

    def join(self, first: Expr, second: Expr) -> Expr:
        return self.value[0](first, second)

    def identity(self, dtype: str) -> Expr:
        if "float" in dtype or self in (Reduction.SUM, Reduction.PRODUCT):
            return tirx.const(self.value[1] if "float" in dtype else int(self.value[1]), dtype)
        return tirx.min_value(dtype) if self is Reduction.MAX else tirx.max_value(dtype)


@dataclass(frozen=True, eq=False)
class Term:
    """`value` goes to the element at `indices`, in each turn of `loops` in which `guards` hold."""

    loops: Loops
    indices: tuple[Expr, ...]
    value: Expr
    guards: tuple[Guard, ...] = ()

    @property
    def conditions(self) -> list[Expr]:
        return [guard.condition for guard in self.guards]

    @property
    def parts(self) -> list[Expr]:
        return [*self.indices, *self.conditions, self.value]

    def mapped(self, change: Callable[[Expr], Expr]) -> "Term":
        guards = tuple(Guard(change(condition), protects) for condition, protects in self.guards)
        return Term(self.loops, tuple(map(change, self.indices)), change(self.value), guards)

    def substituted(self, values: dict[Expr, Expr], loops: Loops) -> "Term":
        return replace(self.mapped(lambda each: substituted(each, values)), loops=loops)


@dataclass(frozen=True, eq=False)
class Stage:
    """One buffer's definition. Only a scatter has guards, or indices other than its loops."""

    buffer: Buffer
    term: Term
    reduction: Reduction | None = None
    initial: Expr | None = None  # a constant that the reduction starts from
    is_scatter: bool = False
    statement: object = None  # the author's, for messages

    @property
    def reduced(self) -> Loops:
        return dict(list(self.term.loops.items())[len(self.term.indices) :])


@dataclass(eq=False)
class Dataflow:
    """The stages, in order. All sizes and indices are int64, and no stage computes in a half type.

    `inputs` and `outputs` go by the parameters' positions. An `inout` one is in both.
    """

    inputs: dict[int, Expr] = field(default_factory=dict)  # buffers and scalar variables
    outputs: dict[int, Buffer] = field(default_factory=dict)
    declared: dict[int, Expr] = field(default_factory=dict)  # each parameter's name and type
    sizes: dict[Expr, tuple[int, int]] = field(default_factory=dict)  # (position, axis)
    stages: list[Stage] = field(default_factory=list)
    constants: dict[Buffer, Expr] = field(default_factory=dict)  # buffers that hold one value
    statement: object = None  # the one that new stages come from

    def extended(self) -> "Dataflow":
        """A copy to add stages to."""
        return replace(self, stages=list(self.stages), constants=dict(self.constants))

    def load(self, source: Expr, indices: Sequence[Expr]) -> Expr:
        """An element of a buffer, or a scalar input, in its working type."""
        if source in self.constants:
            return self.constants[source]
        value = tirx.BufferLoad(source, list(indices)) if has_shape(source) else source
        return cast(value, working_dtype(dtype_of(value)))

    def define(self, name: str, axes: Loops, value: Expr) -> Buffer:
        """A buffer that holds `value` at `axes`. A mere copy is the buffer that it would copy."""
        shape = list(axes.values())
        if isinstance(value, ir.TensorLoad) and is_same(
            [list(value.indices), list(value.source.ty.shape)], [list(axes), shape]
        ):
            return value.source
        buffer = self._add(name, shape, Term(axes, tuple(axes), value))
        if isinstance(value, tirx.FloatImm | tirx.IntImm):
            self.constants[buffer] = value
        return buffer

    def reduce(
        self,
        name: str,
        axes: Loops,
        over: Loops,
        value: Expr,
        reduction: Reduction = Reduction.SUM,
        initial: Expr | None = None,
    ) -> Expr:
        """The reduction of `value` over some loops, in terms of those `axes` that it uses."""
        used = variables(value)
        axes = {axis: extent for axis, extent in axes.items() if axis in used}
        initial = reduction.identity(dtype_of(value)) if initial is None else initial
        term = Term(axes | over, tuple(axes), value)
        return self.load(self._add(name, axes.values(), term, reduction, initial), list(axes))

    def scatter(self, name: str, shape: Iterable[Expr], term: Term) -> Buffer:
        """A buffer of zeros to which `term` is added."""
        zero = Reduction.SUM.identity(dtype_of(term.value))
        return self._add(name, shape, term, Reduction.SUM, zero, is_scatter=True)

    def _add(
        self,
        name: str,
        shape: Iterable[Expr],
        term: Term,
        reduction: Reduction | None = None,
        initial: Expr | None = None,
        is_scatter: bool = False,
    ) -> Buffer:
        buffer = tirx.decl_buffer(list(shape), dtype_of(term.value), name)
        self.stages.append(Stage(buffer, term, reduction, initial, is_scatter, self.statement))
        return buffer

    def needed_for(self, buffers: Iterable[Buffer]) -> list[Stage]:
        needed, stages = set(buffers), []
        for stage in reversed(self.stages):
            if stage.buffer in needed:
                stages.append(stage)
                needed.update(load.source for load in loads(*stage.term.parts))
        return stages[::-1]


def has_shape(source: Expr) -> bool:
    return isinstance(source.ty, tirx.BufferType)


def shape_of(source: Expr) -> list[Expr]:
    return list(source.ty.shape) if has_shape(source) else []


def axes_of(shape: Iterable[Expr]) -> Loops:
    """New loops over a shape."""
    return {ir.Var(f"i{axis}", INDEX): extent for axis, extent in enumerate(shape)}


def without_unit_loops(term: Term) -> Term:
    ones = {loop: index(0) for loop, extent in term.loops.items() if is_constant(extent, 1)}
    return term.substituted(ones, {k: v for k, v in term.loops.items() if k not in ones})
