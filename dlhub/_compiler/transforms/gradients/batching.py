"""A dataflow for a whole batch: each stage that depends on a batched input gets one more axis."""

from collections.abc import Mapping
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.nodes import children, dtype_of
from dlhub._compiler.transforms.gradients.dataflow import Dataflow, Term, axes_of, shape_of
from dlhub._compiler.transforms.gradients.expressions import INDEX, nodes, rewritten, source_of


def batch(flow: Dataflow, inputs: Mapping[Expr, Buffer], outputs: list[Buffer]) -> list[Buffer]:
    """The outputs for `inputs` with a new first axis. The stages for that are added to `flow`."""
    batched, size = dict(inputs), shape_of(next(iter(inputs.values())))[0]
    example = ir.Var("example", INDEX)

    def of_example(root: Expr) -> Expr:
        def replacement(node: Expr) -> Expr | None:
            if (source := batched.get(source_of(node))) is None:
                return None
            return tirx.BufferLoad(source, [example, *map(of_example, children(node))])

        return rewritten(root, replacement)

    for stage in flow.needed_for(outputs):
        if any(source_of(node) in batched for node in nodes(*stage.term.parts)):
            old = stage.term.mapped(of_example)
            term = Term({example: size} | old.loops, (example, *old.indices), old.value, old.guards)
            batched[stage.buffer] = with_batch_axis(stage.buffer, size)
            flow.stages.append(replace(stage, buffer=batched[stage.buffer], term=term))
    for output in outputs:
        if output not in batched:
            axes = axes_of(shape_of(output))
            value = flow.load(output, list(axes))
            batched[output] = flow.define(output.name, {example: size} | axes, value)
    return [batched[output] for output in outputs]


def with_batch_axis(source: Expr, size: Expr) -> Buffer:
    return tirx.decl_buffer([size, *shape_of(source)], dtype_of(source), source.name)
