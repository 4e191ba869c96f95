"""The last steps of a derived function: those that fill its output parameters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.analysis.linear import coefficients
from dlhub._compiler.analysis.polynomials import polynomial
from dlhub._compiler.ir.nests import Recurrence, Step
from dlhub._compiler.ir.stages import Stage, StageKind
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import cast, is_constant, loads_in, same
from dlhub._compiler.tir.nodes import dtype_of, is_buffer, variables_in
from dlhub._compiler.transforms.gradients.cycles import in_running_order
from dlhub._compiler.transforms.gradients.dataflow import Dataflow, as_axes, shape_of
from dlhub._compiler.transforms.gradients.terms import loops_over


def final_steps(flow: Dataflow, results: Mapping[Buffer, Buffer]) -> list[Step | Recurrence]:
    """The steps that fill each output parameter with a buffer of `flow`."""
    steps = in_running_order(flow, flow.needed_for(results.values()))
    writers = Counter(buffer for step in steps for buffer in step.writes)
    moved: dict[Buffer, Buffer] = {}
    for output, source in results.items():
        if writers[source] == 1 and source not in moved and dtype_of(source) == dtype_of(output):
            moved[source] = output
        else:
            axes = loops_over(shape_of(output))
            value = cast(tirx.BufferLoad(source, list(axes)), dtype_of(output))
            steps.append(Stage(output, tuple(axes), value, as_axes(axes)))
    steps = [s.substituted(moved) if moved.keys() & (s.reads | s.writes) else s for s in steps]
    return _cropped(steps, set(results))


def mentioned(steps: Sequence[Step | Recurrence]) -> set[Expr]:
    """The buffers and variables that the steps need."""
    found = {variable for step in steps for variable in step.variables}
    return found | variables_in([shape_of(each) for each in found if is_buffer(each)])


def _cropped(steps: list[Step | Recurrence], outputs: set[Buffer]) -> list[Step | Recurrence]:
    """What is only copied in part, as a padded array's gradient is, is computed for that part."""
    users = Counter(buffer for step in steps for buffer in step.reads | step.writes)
    kept, definitions = list[Step | Recurrence](), dict[Buffer, Stage]()
    for step in steps:
        if isinstance(step, Stage):
            whole = definitions.get(step.value.source) if _is_crop(step) else None
            if whole and users[whole.buffer] == 2 and whole.buffer not in outputs:
                kept.remove(whole)
                part = whole.substituted(dict(zip(whole.indices, step.value.indices, strict=True)))
                step = replace(part, buffer=step.buffer, indices=step.indices, axes=step.axes)
            if not step.in_place:
                definitions[step.buffer] = step
        kept.append(step)
    return kept


def _is_crop(stage: Stage) -> bool:
    """Whether it only copies, and each index of its load is an axis of its own plus an offset."""
    if stage.kind is not StageKind.MAP or not isinstance(stage.value, ir.TensorLoad):
        return False
    axes, moving = [axis.var for axis in stage.axes if not is_constant(axis.extent, 1)], []
    for position in stage.value.indices:
        if loads_in(position) or (steps := coefficients(polynomial(position), axes)) is None:
            return False
        moving += [axis if step == 1 else None for axis, step in steps.items()]
    return same(moving, axes)
