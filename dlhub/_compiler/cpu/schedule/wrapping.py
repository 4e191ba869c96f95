"""A load whose index wraps around along the vectors, as two loads that each run straight.

Before:  x[(j + shift) % n]
After:   x[j + s] if j + s < n else x[j + s - n],  where s = shift % n
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.linear import slope
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import (
    INDEX,
    constant,
    index,
    loads_in,
    replaced,
    simplified,
    substituted,
    uses,
)
from dlhub._compiler.tir.nodes import dtype_of, find

_LONG = 64  # a shorter period would leave few vectors that don't wrap around


def unwrapped(stage: Stage) -> Stage:
    """`stage` with that done wherever an axis goes around at most once along a load's rows."""
    axes = [*stage.axes[-1:], *stage.reduced[-1:]]

    def straight(load: Expr) -> Expr:
        for wrap in find(list(load.indices)[-1:], tirx.FloorMod):
            for axis in axes:
                if sides := _sides(wrap, axis):
                    is_before, *places = sides
                    return tirx.if_then_else(
                        is_before, *(replaced(load, [(wrap, x)]) for x in places)
                    )
        return load

    if not find(stage.expressions, tirx.FloorMod):
        return stage
    return stage.with_values(lambda value: tvm_ffi.structural_map(value, (ir.TensorLoad, straight)))


def between_wraps(load: Expr, lanes: Sequence[Expr]) -> Expr:
    """`load` as it is before its index first wraps around or is mirrored, as in a padded array."""

    def straight(node: Expr) -> Expr:
        return node.a if runs_straight(node, lanes) else node

    return tvm_ffi.structural_map(load, ((tirx.FloorMod, tirx.Min), straight))


def runs_straight(node: Expr, lanes: Sequence[Expr]) -> bool:
    """Whether it is a remainder or a minimum that is its first operand for many lanes on end."""
    if dtype_of(node) != INDEX or loads_in(node) or not any(slope(node.a, x) == 1 for x in lanes):
        return False
    if isinstance(node, tirx.Min):
        return any(slope(node.b, x) == -1 for x in lanes)
    return not uses(node.b, *lanes) and (constant(node.b) or _LONG) >= _LONG


def _sides(wrap: Expr, axis: Axis) -> tuple[Expr, Expr, Expr] | None:
    """Whether the index has yet to wrap around, and what it is before that and after."""
    length = wrap.b
    if dtype_of(wrap) != INDEX or loads_in(wrap) or uses(length, axis.var):
        return None
    step = slope(wrap.a, axis.var)
    if step not in (1, -1) or constant(simplified(axis.extent <= length)) != 1:
        return None
    start = simplified(substituted(wrap, {axis.var: index(0)}))
    if step == 1:
        return axis.var < length - start, start + axis.var, start - length + axis.var
    return axis.var <= start, start - axis.var, start + length - axis.var
