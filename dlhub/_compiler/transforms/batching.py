"""A dataflow for a whole batch: each stage that depends on a batched input gets one more axis.

Before:  y[i] = x[i] * w[i]
After:   y[example, i] = x[example, i] * w[i]
"""

from collections.abc import Mapping
from dataclasses import replace

from tvm import tirx

from dlhub._compiler.ir.stages import Axis
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import rewritten, source_of
from dlhub._compiler.tir.nodes import children, dtype_of
from dlhub._compiler.transforms.gradients.dataflow import Dataflow, shape_of
from dlhub._compiler.transforms.gradients.terms import loops_over


def batch(flow: Dataflow, inputs: Mapping[Expr, Buffer], outputs: list[Buffer]) -> list[Buffer]:
    """The outputs for `inputs` with a new first axis. The stages for that are added to `flow`."""
    batched = dict(inputs)
    example = Axis.new("example", shape_of(next(iter(inputs.values())))[0])

    def of_example(root: Expr) -> Expr:
        def replacement(node: Expr) -> Expr | None:
            if (source := batched.get(source_of(node))) is None:
                return None
            return tirx.BufferLoad(source, [example.var, *map(of_example, children(node))])

        return rewritten(root, replacement)

    stages = flow.runnable_stages_for(outputs)
    for stage in stages:
        if stage.buffer not in batched and not stage.variables.isdisjoint(batched):
            batched[stage.buffer] = with_batch_axis(stage.buffer, example.extent)
    for stage in (each for each in stages if each.buffer in batched):
        flow.steps.append(replace(stage.mapped(of_example), axes=(example, *stage.axes)))
    for output in outputs:
        if output not in batched:
            axes = loops_over(shape_of(output))
            value = flow.load(output, list(axes))
            batched[output] = flow.define(output.name, {example.var: example.extent} | axes, value)
    return [batched[output] for output in outputs]


def with_batch_axis(source: Expr, size: Expr) -> Buffer:
    return tirx.decl_buffer([size, *shape_of(source)], dtype_of(source), source.name)
