"""Small windows, as in pooling and stencils: a few neighbouring outputs for each thread.

Their windows overlap, so the thread loads each element once, and then works in registers.

Before:  y[i] = max(x[i + k - 1] if 0 <= i + k - 1 < n else -inf for k in range(3))
After:   held[d] = x[4 * t + d - 1] if that exists, for d in range(6)
         y[4 * t + j] = max(held[j + k] if 0 <= 4 * t + j + k - 1 < n else -inf for k in range(3))
"""

import math

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.ranges import proves
from dlhub._compiler.cuda.rules.launching import for_each_point, rounded_up, when
from dlhub._compiler.ir.stages import Axis, Stage, every_point, extents_of
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.dtypes import INDEX_TYPES
from dlhub._compiler.tir.expressions import (
    DIVISIONS,
    constant,
    index,
    loads_in,
    may_trap,
    simplified,
    substituted,
    uses,
    wide,
)
from dlhub._compiler.tir.nodes import (
    children,
    dtype_of,
    find,
    is_choice,
    structural_key,
    variables_in,
)

_LINES = 4
_MAX_TERMS, _MAX_NODES = 100, 40_000  # of all a thread's outputs, each of which is written out


def schedule(stage: Stage) -> Stmt | None:
    """`stage` must have each index within its own dimension."""
    terms = math.prod(constant(axis.extent) or _MAX_TERMS + 1 for axis in stage.reduced)
    if not stage.reduction or stage.reduction.companions or terms > _MAX_TERMS:
        return None
    indices = [position for load in stage.loads for position in load.indices]
    if not any(map(stage.is_window, stage.loads)) or loads_in(indices) or may_trap(indices):
        return None
    most = min(_MAX_TERMS, _MAX_NODES // len(find(stage.expressions, ir.Expr))) // terms
    if stage.buffer in stage.reads or not most:
        return None
    return _Patch(stage, _sides(stage, most)).launch()


def _sides(stage: Stage, most: int) -> dict[Axis, int]:
    """How many outputs a thread takes along each axis. A warp's lie side by side along the last.

    Where an index halves the last, two outputs there make its remainder a constant.
    """
    last, lines = stage.axes[-1], stage.axes[-2:][0]
    halves = any(uses(each.a, last.var) for each in find(stage.loads, *DIVISIONS))
    sides = {last: 2 if halves and most > 1 else 1}
    count = min(_LINES, constant(lines.extent) or _LINES, most // sides[last])
    return sides | {lines: 1 << count.bit_length() - 1}


class _Patch:
    """One thread's outputs, and the elements that it holds for them."""

    def __init__(self, stage: Stage, sides: dict[Axis, int]) -> None:
        self._stage, self._sides = stage, sides
        self._patches = {a: Axis.new("patch", rounded_up(a.extent, n)) for a, n in sides.items()}
        self._axes = [self._patches.get(axis, axis) for axis in stage.axes]
        self._held: dict[tvm_ffi.StructuralKey, Stmt] = {}

    def launch(self) -> Stmt:
        outputs = [self._output(places) for places in every_point(self._sides)]
        return for_each_point(self._axes, tirx.stmt_seq(*self._held.values(), *outputs))

    def _output(self, offsets: dict[Axis, int]) -> Stmt:
        stage, reduction = self._stage, self._stage.reduction
        assert reduction
        places = {a.var: self._patches[a].var * self._sides[a] + n for a, n in offsets.items()}
        total = local_buffer("total", dtype_of(reduction.accumulator), 1)
        values = places | {reduction.accumulator: total[index(0)]}
        updates = [self._at(reduction.initial, values)]
        for term in every_point({axis: int(axis.extent) for axis in reduction.axes}):
            taps = {axis.var: index(n) for axis, n in term.items()}
            updates.append(self._at(reduction.update, values | taps))
        place = substituted(list(stage.indices), places)
        return when(
            tirx.all(*(places[axis.var] < axis.extent for axis in offsets)),
            tirx.AllocBuffer(total),
            *(tirx.BufferStore(total, each, [index(0)]) for each in updates),
            tirx.BufferStore(stage.buffer, self._at(stage.value, values), place),
        )

    def _at(self, root: Expr, values: dict[Expr, Expr]) -> Expr:
        """`root` at one point, without the choices that this decides, and reading registers."""
        root = tvm_ffi.structural_map(substituted(root, values), ((ir.Call, tirx.Select), _decided))
        return tvm_ffi.structural_map(root, (ir.TensorLoad, self._register))

    def _register(self, load: Expr) -> Expr:
        if load.source not in self._stage.reads:
            return load
        load = tirx.BufferLoad(load.source, [simplified(each) for each in load.indices])
        if (key := structural_key(load)) not in self._held:
            bounds = zip(load.indices, map(wide, load.source.ty.shape), strict=True)
            checks = [each for i, size in bounds for each in (i >= 0, i < size)]
            if checks := [each for each in checks if not proves(each, extents_of(self._axes))]:
                load = tirx.if_then_else(tirx.all(*checks), load, tirx.const(0, dtype_of(load)))
            self._held[key] = tirx.Bind(ir.Var("held", load.ty), load)
        return self._held[key].var


def _decided(node: Expr) -> Expr:
    if not is_choice(node):
        return node
    condition, then, other = children(node)
    is_of_indices = all(dtype_of(each) in INDEX_TYPES for each in variables_in(condition))
    if not is_of_indices or find(condition, ir.TensorLoad, ir.Call, tirx.FloatImm):
        return node
    known = constant(simplified(condition))
    return node if known is None else then if known else other
