"""A program in which each buffer is defined once, whole, from earlier ones."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tvm import ir, tirx

from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.nests import Step
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, StageKind
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.dtypes import working_dtype
from dlhub._compiler.tir.expressions import cast, same
from dlhub._compiler.tir.nodes import dtype_of, is_buffer, scalars_in
from dlhub._compiler.transforms.gradients.terms import Loops, Term, ragged
from dlhub._kernels.derivations import NotDerivableError

_MAX_QUOTED = 200


@dataclass(eq=False)
class Dataflow:
    """The steps, in order. All sizes and indices are int64, and none computes in a half type.

    A step is a map, a reduction with a combiner, or a scatter-add into zeros. Or else it is an
    obstacle: it updates its own copies of some buffers as the author wrote, and has no derivative.

    `inputs` and `outputs` go by the parameters' positions. An `inout` one is in both.
    """

    inputs: dict[int, Expr] = field(default_factory=dict)  # buffers and scalar variables
    outputs: dict[int, Buffer] = field(default_factory=dict)
    declared: dict[int, Expr] = field(default_factory=dict)  # each parameter's name and type
    sizes: dict[Expr, tuple[int, int]] = field(default_factory=dict)  # (position, axis)
    checks: list[Stmt] = field(default_factory=list)  # assertions about sizes and scalars
    steps: list[Step] = field(default_factory=list)
    obstacles: dict[Step, tuple[str, Stmt]] = field(default_factory=dict)  # why, and where
    ahead: set[Buffer] = field(default_factory=set)  # histories that earlier steps may read
    constants: dict[Buffer, Expr] = field(default_factory=dict)  # buffers that hold one value
    places: dict[object, Expr] = field(default_factory=dict)  # loads of stored indices, by form
    statement: Stmt = None  # the one that new stages come from

    def extended(self) -> "Dataflow":
        """A copy to add stages to."""
        return replace(
            self,
            places=dict(self.places),
            steps=list(self.steps),
            constants=dict(self.constants),
            ahead=set(self.ahead),
        )

    def load(self, source: Expr, indices: Sequence[Expr]) -> Expr:
        """An element of a buffer, or a scalar input, in its working type."""
        if source in self.constants:
            return self.constants[source]
        value = tirx.BufferLoad(source, list(indices)) if is_buffer(source) else source
        return cast(value, working_dtype(dtype_of(value)))

    def define(self, name: str, axes: Loops, value: Expr) -> Buffer:
        """A buffer that holds `value` at `axes`. A mere copy is the buffer that it would copy."""
        is_load = isinstance(value, ir.TensorLoad)
        if is_load and same([*value.indices, *shape_of(value.source)], [*axes, *axes.values()]):
            return value.source
        buffer = self.store(name, axes, value)
        if isinstance(value, tirx.FloatImm | tirx.IntImm):
            self.constants[buffer] = value
        return buffer

    def store(
        self, name: str, axes: Loops, value: Expr, reduction: Reduction | None = None
    ) -> Buffer:
        """A new buffer that holds `value` at `axes`."""
        if ragged(axes):
            raise NotDerivableError("it needs an array whose length comes from another's values")
        buffer = tirx.decl_buffer(list(axes.values()), dtype_of(value), name)
        stage = Stage(
            buffer, tuple(axes), value, as_axes(axes), reduction, statement=self.statement
        )
        self.steps.append(stage)
        return buffer

    def history(self, name: str, like: Buffer) -> Buffer:
        """A buffer that may be read before `close` defines it, at other steps of its first axis."""
        buffer = tirx.decl_buffer(shape_of(like), working_dtype(dtype_of(like)), name)
        self.ahead.add(buffer)
        return buffer

    def close(self, history: Buffer, axes: Loops, value: Expr) -> Buffer:
        self.steps.append(Stage(history, tuple(axes), value, as_axes(axes)))
        return history

    def reduce(
        self,
        name: str,
        axes: Loops,
        over: Loops,
        value: Expr,
        combiner: Combiner = Combiner.SUM,
        initial: Expr | None = None,
    ) -> Expr:
        """The reduction of `value` over some loops, in terms of those `axes` that it uses."""
        used = scalars_in([value, *ragged(over).values()])
        axes = {axis: extent for axis, extent in axes.items() if axis in used}
        initial = combiner.identity(dtype_of(value)) if initial is None else initial
        reduction = Reduction.of(as_axes(over), combiner, value, initial)
        return self.load(self.store(name, axes, reduction.accumulator, reduction), list(axes))

    def scatter(self, name: str, shape: Iterable[Expr], term: Term) -> Buffer:
        """A buffer of zeros to which `term` is added."""
        buffer = tirx.decl_buffer(list(shape), dtype := dtype_of(term.value), name)
        sums = Reduction.of(as_axes(term.loops), Combiner.SUM, term.value, tirx.const(0, dtype))
        stage = Stage(
            buffer, term.indices, sums.accumulator, (), sums, term.guards, StageKind.SCATTER
        )
        self.steps.append(replace(stage, statement=self.statement))
        return buffer

    def needed_for(self, buffers: Iterable[Buffer]) -> list[Step]:
        needed, count = set(buffers), -1
        while count < (count := len(needed)):  # a history leads back to later steps
            for step in reversed(self.steps):
                needed |= set() if needed.isdisjoint(step.writes) else step.reads
        return [step for step in self.steps if not needed.isdisjoint(step.writes)]

    def stages_for(self, buffers: Iterable[Buffer]) -> list[Stage]:
        """The same steps. Raises NotDerivableError if one is an obstacle."""
        return list(map(self.as_stage, self.needed_for(buffers)))

    def runnable_stages_for(self, buffers: Iterable[Buffer]) -> list[Stage]:
        """The same, with the obstacles that are stages: a scan still has independent axes."""
        return [s if isinstance(s, Stage) else self.as_stage(s) for s in self.needed_for(buffers)]

    def as_stage(self, step: Step) -> Stage:
        if step in self.obstacles or not isinstance(step, Stage):
            reason, statement = self.obstacles[step]
            raise NotDerivableError(reason, quoted(statement))
        return step


def shape_of(source: Expr) -> list[Expr]:
    """That of a buffer, and none for a scalar."""
    return list(source.ty.shape) if is_buffer(source) else []


def as_axes(loops: Loops) -> tuple[Axis, ...]:
    return tuple(map(Axis, loops, loops.values()))


@contextlib.contextmanager
def blaming(statement: Stmt) -> Iterator[None]:
    """Quote the statement in a refusal that has none yet."""
    try:
        yield
    except NotDerivableError as error:
        error.statement = error.statement or quoted(statement)
        raise


def quoted(statement: Stmt) -> str:
    """The line that shows a statement best. TVM prints the declarations of its variables first."""
    if statement is None:
        return ""
    lines = [line for line in str(statement).splitlines() if line and not line.startswith("#")]
    if not isinstance(statement, tirx.BufferStore):
        lines = [line for line in lines if " = T." not in line][:1] or lines
    return lines[-1].strip()[:_MAX_QUOTED]
