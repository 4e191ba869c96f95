"""Maps that read along one axis and write along another: a tile for each block, in shared memory.

The block's threads read the tile by rows, and after a barrier they write it by columns. So
neighbouring threads touch neighbouring elements on both sides.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from dlhub._compiler.cuda.rules import points
from dlhub._compiler.cuda.rules.launching import (
    THREADS,
    barrier,
    coordinates,
    either,
    launch,
    rounded_up,
    shared_buffer,
    when,
    with_names,
)
from dlhub._compiler.cuda.rules.runs import certain_loads, lie_side_by_side
from dlhub._compiler.ir.stages import Axis, Stage, joint_extent
from dlhub._compiler.ir.writing import at_one_point, looped
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import replaced, substituted, uses
from dlhub._compiler.tir.nodes import dtype_of
from dlhub._compiler.transforms.rows import is_scattered

_SIDE = 32
_MIN_SIDE = 20  # a thinner one would leave too much of each tile empty
_MAX_TILES = 4  # so that float64s fit in 48 KiB


def schedule(stage: Stage) -> Stmt | None:
    if stage.reduction or len(stage.axes) < 2:
        return None
    *others, written = stage.axes
    scattered = [x for x in certain_loads(stage.value, written) if is_scattered(x, written)]
    by_axis = {a: [x for x in scattered if lie_side_by_side(x, a)][:_MAX_TILES] for a in others}
    read = max(others, key=lambda axis: len(by_axis[axis]))
    if not by_axis[read] or uses(by_axis[read], stage.buffer):
        return None
    return either(
        tirx.min(read.extent, written.extent) >= _MIN_SIDE,
        lambda: _in_tiles(stage, read, written, by_axis[read]),
        lambda: either(
            read.extent < written.extent,
            lambda: _along(stage, read),
            lambda: _along(stage, written),
        ),
    )


def _along(stage: Stage, thin: Axis) -> Stmt:
    """Threads take runs along a thin side. A warp then has neighbours along the other, too."""
    return points.in_runs(replace(stage, axes=(*(a for a in stage.axes if a is not thin), thin)))


def _in_tiles(stage: Stage, read: Axis, written: Axis, loads: Sequence[Expr]) -> Stmt:
    tiles = {axis: Axis.new("tile", rounded_up(axis.extent, _SIDE)) for axis in (read, written)}
    tasks = [tiles.get(axis, axis) for axis in stage.axes]
    # The padding spreads a column of the tile over the memory's banks.
    held = [shared_buffer("tile", dtype_of(load), _SIDE, _SIDE + 1) for load in loads]
    place = [Axis.new("offset", _SIDE).var for _ in tiles]
    offsets = dict(zip(tiles, place, strict=True))
    positions = {axis.var: tiles[axis].var * _SIDE + offsets[axis] for axis in tiles}
    is_inside = tirx.all(*(positions[axis.var] < axis.extent for axis in tiles))
    pairs = list(zip(loads, held, strict=True))
    reading = tirx.stmt_seq(*(tirx.BufferStore(tile, load, place) for load, tile in pairs))
    writing = replaced(at_one_point(stage), [(load, tile[tuple(place)]) for load, tile in pairs])

    def body(block: Expr, thread: Expr) -> Stmt:
        def over_tile(statement: Stmt, near: Axis, far: Axis) -> Stmt:
            sweep = Axis.new("sweep", _SIDE * _SIDE // THREADS)
            line = sweep.var * (THREADS // _SIDE) + thread // _SIDE
            nest = substituted(when(is_inside, statement), positions)
            nest = substituted(nest, {offsets[near]: thread % _SIDE, offsets[far]: line})
            return when(block < joint_extent(tasks), looped([sweep], nest, tirx.ForKind.UNROLLED))

        turning = tirx.stmt_seq(
            *map(tirx.AllocBuffer, held),
            over_tile(reading, read, written),
            barrier(),
            over_tile(writing, written, read),
        )
        return with_names(coordinates(tasks, block), turning)

    return launch(joint_extent(tasks), body)
