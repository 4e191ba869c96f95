"""The innermost loops of a contraction: a tile of totals that stays in registers."""

from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import tirx

from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.tiling import vector_loops
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.ir.writing import local_buffer, looped
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import constant, simplified
from dlhub._compiler.tir.nodes import dtype_of

PANEL = 16
"""The columns that lie together in a packed operand, on every processor."""
MAX_ROWS = 6


def schedule(stage: Stage, cpu: Processor) -> Stmt:
    """A reduction whose last axes are its rows, its panels, and the lanes of a panel."""
    bits = max(tvm_ffi.dtype(dtype_of(stage.buffer)).bits, 32)
    per_panel = PANEL * bits // cpu.bits
    # Three quarters of the registers hold totals, and the rest hold operands.
    panels = max(cpu.registers // 8 // per_panel, 1)
    rows = max(min(cpu.registers * 3 // 4 // (panels * per_panel), MAX_ROWS), 1)
    *outer, row_axis, panel_axis, lane = stage.axes
    nests = []
    for across, panel, column in _divided(panel_axis, panels):
        for down, row, position in _divided(row_axis, rows):
            piece = stage.substituted({panel_axis.var: column, row_axis.var: position})
            nests.append(
                looped([across, *outer, down], _in_tile(replace(piece, axes=(row, panel, lane))))
            )
    return tirx.stmt_seq(*nests) if nests else tirx.Evaluate(0)


def _divided(axis: Axis, size: int) -> Iterator[tuple[Axis, Axis, Expr]]:
    """The axes over tiles and in one, and their position: for whole tiles, then for the rest."""
    whole, rest = simplified(axis.extent // size), simplified(axis.extent % size)
    last = constant(rest) or 1
    for start, count, own in ((0, whole, size), (whole * size, rest // last, last)):
        if constant(count) != 0:
            tiles, within = Axis.new(axis.var.name, count), Axis.new(axis.var.name, own)
            yield tiles, within, start + tiles.var * own + within.var


def _in_tile(stage: Stage) -> Stmt:
    totals = local_buffer("totals", dtype_of(stage.buffer), *(int(a.extent) for a in stage.axes))
    nests = [vector_loops(part, PANEL, unrolled=2) for part in stage.through(totals)]
    return tirx.stmt_seq(tirx.AllocBuffer(totals), *nests)
