"""Gives a sum of narrow floats a float32 total. A bfloat16 total of ones would stop at 256.

Before:  y[i] = y[i] + a[i, k] * b[k]
After:   total[i] = total[i] + float32(a[i, k]) * float32(b[k]), and then y[i] = bfloat16(total[i])
"""

from dataclasses import replace

from tvm import s_tir, tirx

from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.nests import Nest, Opaque, Step
from dlhub._compiler.ir.reading import read_nests
from dlhub._compiler.ir.stages import Reduction, Stage, buffer_over
from dlhub._compiler.ir.writing import write_body
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.blocks import has_schedule
from dlhub._compiler.tir.dtypes import is_narrow_float
from dlhub._compiler.tir.expressions import is_constant
from dlhub._compiler.tir.nodes import dtype_of, find
from dlhub._compiler.transforms.fusion import with_starts_joined


def with_float32_totals(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """It changes the sums that are reduction blocks, and that have not been scheduled."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.iter_values:
        return function
    steps, totals = list[Step](), []
    for statement in tirx.stmt_list(root.block.body):
        if widened := _widened(statement):
            totals.append(widened[0].buffer)
        steps += widened or [Opaque(statement)]
    return write_body(function, steps, [*root.block.alloc_buffers, *totals]) if totals else function


def _widened(statement: Stmt) -> list[Stage]:
    """A stage that sums in float32, and one that rounds. Nothing, if it is no narrow sum."""
    starts = [block.init for block in find(statement, s_tir.SBlock) if block.init is not None]
    is_narrow = any(is_narrow_float(dtype_of(s.buffer)) for s in find(starts, tirx.BufferStore))
    if not is_narrow or has_schedule(statement):
        return []
    (nest,) = read_nests([statement], ())
    steps = with_starts_joined(nest.stages) if isinstance(nest, Nest) and nest.is_regular else []
    match steps:
        case [Stage(reduction=Reduction(combination=(Combiner.SUM, term)) as narrow) as stage]:
            term = (
                tirx.Mul(_wide(term.a), _wide(term.b))
                if isinstance(term, tirx.Mul)
                else _wide(term)
            )
            reduction = Reduction.of(narrow.axes, Combiner.SUM, term, _wide(narrow.initial))
            value = tirx.Cast(dtype_of(stage.buffer), reduction.accumulator)
            totals = buffer_over(stage.axes, "float32", f"{stage.buffer.name}_total")
            return list(replace(stage, value=value, reduction=reduction).through(totals))
    return []


def _wide(value: Expr) -> Expr:
    is_zero = is_constant(value, 0)
    return tirx.const(value.value, "float32") if is_zero else tirx.Cast("float32", value)
