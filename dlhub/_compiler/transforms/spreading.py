"""A transposed convolution, which reads an operand spread out with zeros, as a plain product.

Before:  y[o, i] += (x[c, (i + k) // 2] if (i + k) % 2 == 0 else 0) * w[o, c, k]
After:   products[u, k, o] += x[c, u] * w[o, c, k]
         zeros[k, o] += 0 * w[o, c, k]
         y[o, i] += products[(i + k) // 2, k, o] if (i + k) % 2 == 0 else zeros[k, o]

The terms are the same, in another order, but each zero is multiplied once for all the outputs.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.arithmetic.sealing import unsealed
from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.nests import Nest
from dlhub._compiler.ir.reading import read_nests
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, StageKind, extents_of
from dlhub._compiler.ir.writing import write_body
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.blocks import has_schedule
from dlhub._compiler.tir.expressions import (
    index,
    is_constant,
    loads_in,
    may_trap,
    replaced,
    same,
    simplifier,
    substituted,
    uses,
    wide,
)
from dlhub._compiler.tir.nodes import dtype_of, find, operation, sizes_in
from dlhub._compiler.tir.scopes import Guard, Scope
from dlhub._compiler.transforms.fusion import with_starts_joined

_MIN_TERMS = 4  # for each tap. Fewer don't repay storing their sum


def with_spread_sums_factored(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """It changes the sums of that form in a function of blocks that has no schedule."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.iter_values:
        return function
    if not _tests_a_grid(root) or has_schedule(root):
        return function
    statements, scratch = tirx.stmt_list(root.block.body), list(root.block.alloc_buffers)
    nests = list(read_nests(statements, scratch))
    regular = [x for x in nests if isinstance(x, Nest) and x.is_regular and not x.temporaries]
    own = [with_starts_joined(nest.stages) for nest in regular]
    stages = [stage for each in own for stage in each if isinstance(stage, Stage)]
    written = [stage.buffer for stage in stages]
    if len(regular) < len(nests) or len(set(written)) < len(written):
        return function
    if any(not stage.reads.isdisjoint(written[at:]) for at, stage in enumerate(stages)):
        return function
    maps = {stage.buffer: stage for stage in stages if _defines_all(stage)}
    new = [part for stage in stages for part in _factored(stage, maps) or [stage]]
    if len(new) == len(stages):
        return function
    scratch += [stage.buffer for stage in new if stage.buffer not in set(written)]
    needed, kept = set(function.params), list[Stage]()
    for stage in reversed(new):
        if stage.buffer in needed:
            needed, kept = needed | stage.reads, [stage, *kept]
    return write_body(function, kept, [buffer for buffer in scratch if buffer in needed])


def _tests_a_grid(root: Expr) -> bool:
    return bool(find(find(root, tirx.EQ), tirx.FloorMod, tirx.Mod))


def _defines_all(stage: Stage) -> bool:
    """Whether it is a map with a point for each element of its buffer."""
    shape = [*map(wide, stage.buffer.ty.shape)]
    extents = extents_of(stage.axes)
    sizes = [extents.get(i, index(1) if is_constant(i, 0) else None) for i in stage.indices]
    return stage.kind is StageKind.MAP and same(sizes, shape)


def _factored(stage: Stage, maps: Mapping[Buffer, Stage]) -> list[Stage]:
    if stage.combiner is not Combiner.SUM or dtype_of(stage.buffer) not in ("float32", "float64"):
        return []
    assert stage.reduction
    assert stage.reduction.combination
    loops = (*stage.axes, *stage.reduced)
    skipping, product = _unwrapped(stage.reduction.combination[1], {}, loops)
    if not isinstance(product, tirx.Mul):
        return []
    for spread, weight in ((product.a, product.b), (product.b, product.a)):
        zeroing, value = _unwrapped(spread, maps, loops)
        conditions = [*skipping, *zeroing]
        if not (skipping and zeroing) and _tests_a_grid(conditions) and len(loads_in(value)) == 1:
            return _stages(stage, conditions, value, weight, multiplies_zeros=bool(zeroing))
    return []


def _unwrapped(
    value: Expr, maps: Mapping[Buffer, Stage], loops: tuple[Axis, ...]
) -> tuple[list[Expr], Expr]:
    """The conditions without which `value` is 0, outermost first, and what it is with them."""
    conditions: list[Expr] = []
    while True:
        if operation(value) == "if_then_else" and is_constant(unsealed(value.args[2]), 0):
            conditions, value = [*conditions, value.args[0]], value.args[1]
        elif isinstance(value, ir.TensorLoad) and value.source in maps:
            source = maps[value.source]
            pairs = zip(source.indices, value.indices, strict=True)
            inner = substituted(source.value, {k: v for k, v in pairs if isinstance(k, ir.Var)})
            if operation(inner) != "if_then_else" or not is_constant(unsealed(inner.args[2]), 0):
                return conditions, value
            if not _is_inside(value, Scope((*loops, *map(Guard, conditions)))):
                return conditions, value  # its index has yet to be checked
            value = inner
        else:
            return conditions, value


def _is_inside(load: Expr, scope: Scope) -> bool:
    ranges = Ranges([size for size in sizes_in(load) if isinstance(size, ir.Var)])
    pairs = zip(load.indices, map(wide, load.source.ty.shape), strict=True)
    return all(ranges.proves(test, scope) for at, size in pairs for test in (at >= 0, at < size))


def _stages(
    stage: Stage, conditions: list[Expr], value: Expr, weight: Expr, *, multiplies_zeros: bool
) -> list[Stage]:
    assert stage.reduction
    (load,), simplify = loads_in(value), simplifier(extents_of((*stage.axes, *stage.reduced)))
    places = [axis for axis in stage.axes if uses(conditions, axis.var)]
    taps = [axis for axis in stage.reduced if uses(conditions, axis.var)]
    inner = [axis for axis in stage.reduced if axis not in taps]
    moving = [axis.var for axis in (*places, *taps)]
    pairs = enumerate(zip(load.indices, load.source.ty.shape, strict=True))
    sources = {d: Axis.new("source", wide(size)) for d, (i, size) in pairs if uses(i, *moving)}
    others = [axis for axis in stage.axes if axis not in places]
    spread = [load.indices[d] for d in sources]
    indices = [sources[d].var if d in sources else simplify(i) for d, i in enumerate(load.indices)]
    value = replaced(value, [(load, load.source[tuple(indices)])])
    is_apart = not uses(weight, *(a.var for a in places)) and not uses(value, *moving)
    if not is_apart or uses(spread, *(a.var for a in (*others, *inner))) or not taps:
        return []
    if all(a.is_under(_MIN_TERMS) for a in inner) or loads_in(conditions) or may_trap(conditions):
        return []
    weight = replaced(
        weight, [(x, x.source[tuple(map(simplify, x.indices))]) for x in loads_in(weight)]
    )
    channels = [axis for axis in others if uses(weight, axis.var)]
    batch, zero = [a for a in others if a not in channels], tirx.const(0, dtype_of(value))

    def summed(name: str, term: Expr, axes: list[Axis]) -> Stage:
        total = Reduction.of(inner, Combiner.SUM, term, zero)
        return replace(
            Stage.holding(name, total.update, axes), value=total.accumulator, reduction=total
        )

    stages = [
        summed("products", tirx.Mul(value, weight), [*batch, *sources.values(), *taps, *channels])
    ]
    # This is `0 * weight`, without a derivative that would take long to come to 0.
    nothing = tirx.Select(tirx.abs(weight) < like(zero, math.inf), zero, like(zero, math.nan))
    stages += [summed("zeros", nothing, [*taps, *channels])] * multiplies_zeros
    term = substituted(stages[0].element, {a.var: load.indices[d] for d, a in sources.items()})
    otherwise = stages[1].element if multiplies_zeros else zero
    term = tirx.if_then_else(tirx.all(*conditions), term, otherwise)
    total = Reduction.of(taps, Combiner.SUM, term, stage.reduction.initial)
    return [*stages, replace(stage, value=total.accumulator, reduction=total)]
