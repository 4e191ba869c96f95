"""`Tiling`: one loop nest under one of TVM's schedules, and the plain loops that come of it."""

import math
from collections.abc import Sequence

import tvm
from tvm import ir, s_tir, tirx

from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.ir.writing import block_of, in_loops
from dlhub._compiler.tir.aliases import IrNode, Stmt
from dlhub._compiler.tir.expressions import constant, index
from dlhub._compiler.tir.nodes import find, is_buffer
from dlhub._compiler.tir.rewrites import with_block_parts

LoopHandle = IrNode
"""A schedule's handle on a loop."""

_ROWS_PER_TASK = 8  # so that short rows don't each pay for finding their place
_LOWERING = tvm.transform.Sequential(
    [s_tir.transform.ConvertBlocksToOpaque(), s_tir.transform.LowerOpaqueBlock()]
)


class Tiling:
    """A `schedule` of one block, with a loop for each axis. Its points are proved independent."""

    def __init__(self, block: s_tir.SBlock) -> None:
        nest = in_loops(block)
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", nest))
        function = tirx.PrimFunc(_free_variables(nest), root).with_attr("s_tir", True)
        self.schedule = s_tir.Schedule(function, enable_check=False)
        self._block = self.schedule.get_sblock(block.name_hint)
        self.loops: list[LoopHandle] = list(self.schedule.get_loops(self._block))

    @staticmethod
    def of(stage: Stage) -> "Tiling":
        """The points of a stage. One that reduces must store its accumulator as it is."""
        written = [ir.Range.from_min_extent(position, index(1)) for position in stage.indices]
        regions = [tirx.BufferRegion(stage.buffer, written)]
        return Tiling(with_block_parts(block_of(stage, "stage"), writes=regions))

    @staticmethod
    def over(axes: Sequence[Axis], tile: Stmt) -> "Tiling":
        """The tiles of a stage, each of which is scheduled already."""
        kind = tirx.IterVar.DataPar
        iterators = [tirx.IterVar(ir.Range(index(0), axis.extent), axis.var, kind) for axis in axes]
        return Tiling(s_tir.SBlock(iterators, [], [], "tile", tile))

    def split(self, loop: LoopHandle, count: int, *inner: int) -> list[LoopHandle]:
        """Split it in parts of at most `count`, even ones if they can be, and `inner` within."""
        if extent := constant(self.schedule.get(loop).extent):
            extent = math.ceil(extent / math.prod(inner))
            count = math.ceil(extent / math.ceil(extent / count))
        return list(self.schedule.split(loop, [None, count, *inner]))

    def share(
        self, outer: Sequence[LoopHandle], last: LoopHandle, count: int, *inner: int
    ) -> list[LoopHandle]:
        """Make some rows, by `count` of the last loop, one task. Returns the inner loops."""
        chunk, _, *within = self.split(last, count, *inner)
        tasks = [*outer, chunk]
        if outer:
            tasks[-2], row = self.split(outer[-1], _ROWS_PER_TASK)
            self.schedule.reorder(chunk, row)
        for loop in tasks:
            self.schedule.parallel(loop)
        return within

    def reduce_outside(self, terms: Sequence[LoopHandle], points: Sequence[LoopHandle]) -> None:
        """Take each term for all of `points` in turn, after giving them their initial values."""
        self.schedule.reorder(*terms, *points)
        self.schedule.decompose_reduction(self._block, terms[0])

    def lowered(self) -> Stmt:
        return _LOWERING(self.schedule.mod)["main"].body


def vector_loops(stage: Stage, lanes: int, unrolled: int = 0) -> Stmt:
    """A stage in vectors along its last axis, with so many axes before that one unrolled.

    The terms of a reduction are taken outermost, so its totals must be few.
    """
    tiling, rank = Tiling.of(stage), len(stage.axes)
    (*points, lane), terms = tiling.loops[:rank], tiling.loops[rank:]
    for loop in points[rank - 1 - unrolled :]:
        tiling.schedule.unroll(loop)
    if constant(stage.axes[-1].extent) != lanes:
        vector, lane = tiling.schedule.split(lane, [None, lanes])
        points.append(vector)
    tiling.schedule.vectorize(lane)
    if terms:
        tiling.reduce_outside(terms, [*points, lane])
    return tiling.lowered()


def _free_variables(nest: Stmt) -> list[IrNode]:
    bound = {node.var for node in find(nest, tirx.IterVar, tirx.Bind)}
    bound |= {loop.loop_var for loop in find(nest, tirx.For)}
    bound |= {node.buffer for node in find(nest, tirx.AllocBuffer)}
    free = [variable for variable in find(nest, ir.Var) if variable not in bound]
    free += find([buffer.ty for buffer in filter(is_buffer, set(free))], ir.Var)
    return sorted(dict.fromkeys(free), key=is_buffer)
