"""Proves that a loop's iterations touch none of each other's elements."""

import collections
from collections.abc import Sequence

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.indices import (
    are_equal,
    constant,
    loads_in,
    same,
    slope,
    substituted,
    uses,
    wide,
)
from dlhub._compiler.tir.nodes import find

_PURE = 1  # TVM's effect kinds up to this one neither read nor write any state
_PLAIN = (
    *(tirx.For, tirx.SeqStmt, tirx.IfThenElse, tirx.While),
    *(tirx.BufferStore, tirx.AllocBuffer, tirx.Bind),
)


def is_transparent(nest: Stmt) -> bool:
    """Whether all that `nest` does is seen in its loads and stores."""
    calls = [call.op for call in find(nest, ir.Call)]
    accesses = [i for node in find(nest, ir.TensorLoad, tirx.BufferStore) for i in node.indices]
    return (
        all(isinstance(statement, _PLAIN) for statement in find(nest, tirx.Stmt))
        and all(isinstance(op, ir.Op) and _is_pure(op) for op in calls)
        and not find(accesses, tirx.Ramp, tirx.Broadcast)
    )


def is_independent(loop: Stmt) -> bool:
    """Whether the iterations of a transparent loop may run in any order, or at once."""
    private = {node.buffer for node in find(loop.body, tirx.AllocBuffer)}
    written: dict[Buffer, list[Sequence[Expr]]] = collections.defaultdict(list)
    for store in find(loop.body, tirx.BufferStore):
        if store.buffer not in private:
            written[store.buffer].append(store.indices)
    inner = find(loop.body, tirx.For)  # innermost first
    bound = [node.var for node in find(loop.body, tirx.Bind)]
    for buffer, places in written.items():
        places += [load.indices for load in loads_in(loop, buffer)]
        if not any(
            all(same(first, other) for other in others)
            and not (loads_in(first) or uses(first, *bound))
            and _separates(wide(first), loop, inner)
            for first, *others in zip(*places, strict=True)
        ):
            return False
    return True


def _is_pure(op: ir.Op) -> bool:
    effect = op.get_attr("TCallEffectKind")
    return effect is not None and int(effect) <= _PURE and "address" not in op.name


def _separates(position: Expr, loop: Stmt, inner: Sequence[Stmt]) -> bool:
    """Whether `position` reads as a number in which `loop` is a digit above all of `inner`."""
    digits = [other for other in inner if uses(position, other.loop_var)] + [loop]
    variables = [digit.loop_var for digit in digits]
    span = None  # of the digits so far
    for digit in digits:
        stand_in = ir.Var("digit", "int64")
        weight = slope(_with_wide(position, digit.loop_var, stand_in), stand_in)
        if weight is None or uses(weight, *variables):
            return False
        if span is None:
            if not constant(weight):
                return False
        elif not are_equal(weight, span) and not 0 < (constant(span) or 0) <= (
            constant(weight) or 0
        ):
            return False
        if digit is not loop and (loads_in(digit.extent) or uses(digit.extent, *variables)):
            return False
        span = weight * wide(digit.extent)
    return True


def _with_wide(position: Expr, variable: Expr, stand_in: Expr) -> Expr:
    return wide(substituted(position, {variable: stand_in.astype(variable.ty.dtype)}))
