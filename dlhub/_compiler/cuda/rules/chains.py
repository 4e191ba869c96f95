"""A chain's tiles on a GPU: a few large ones, for each of which the host launches every stage."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.cuda.counts import with_named_counts
from dlhub._compiler.ir.nests import Step
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.ir.writing import with_temporaries
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import substituted, uses
from dlhub._compiler.tir.nodes import children, dtype_of, find, is_choice
from dlhub._compiler.transforms.chains.finding import Chain
from dlhub._compiler.transforms.chains.tiles import Block, Pass, Tiles, runs, within_budget

Schedule = Callable[[Sequence[Step], set[Buffer]], list[Stmt]]
"""Gives steps their rules. Only they use the buffers that it is given, and it may add to those."""

ELEMENTS, ROWS = 32 << 20, 1024  # in a tile, which has to keep every multiprocessor busy


def cut(chain: Chain) -> Tiles | None:
    """TVM moves each allocation to the top, so its size must need no name."""
    return within_budget(chain, ELEMENTS, ROWS, has_names=False)


def launches(
    steps: Sequence[Step], temporaries: set[Buffer], sizes: set[Expr], rules: Schedule
) -> Stmt:
    """The launches for `steps`, after their temporaries. The host knows the `sizes`."""
    nests, needed = [], set(temporaries)

    def scheduled(run: Sequence[Step], private: Iterable[Buffer] = ()) -> list[Stmt]:
        found = rules(run, own := set(private))
        needed.update(own)
        return found

    def in_order(stages: Sequence[Stage]) -> Stmt:
        return tirx.stmt_seq(*scheduled(stages))

    def tile(step: Pass, number: Expr) -> Stmt:
        names, blocks = step.tiles.blocks(number)
        nest = _with_room_for_any_tile(step.on_tile(blocks, in_order), step.tiles, blocks)
        return tirx.stmt_seq(*names, with_named_counts(nest, sizes | {x.var for x in names}))

    for run, private in runs(steps, temporaries, cut):
        if isinstance(run, Pass):
            nests.append(run.in_turn(in_order, partial(tile, run)))
            needed |= run.scratch
        else:
            nests += scheduled(run, private)
    return with_temporaries(nests, needed)


def _with_room_for_any_tile(nest: Stmt, tiles: Tiles, blocks: dict[Axis, Block]) -> Stmt:
    """A rule's own arrays are allocated once, so their sizes can't be those of the tile in hand.

    Each size grows with the tile, but may choose between cases.
    """
    extents = {block.inner.extent: tiles.lengths[axis] for axis, block in blocks.items()}
    largest = {name: length for name, length in extents.items() if isinstance(name, ir.Var)}

    def larger(node: Expr) -> Expr:
        return tirx.Max(*children(node)[1:]) if is_choice(node) else node

    def enough(size: Expr) -> Expr:
        bound = tvm_ffi.structural_map(size, ((ir.Call, tirx.Select), larger))
        return substituted(tirx.Select(tiles.count > 1, bound, size), largest)

    arrays = [node.buffer for node in find(nest, tirx.AllocBuffer)]
    changes = {
        old: tirx.decl_buffer([*map(enough, old.ty.shape)], dtype_of(old), old.name)
        for old in arrays
        if uses(old.ty.shape, *largest)
    }
    return substituted(nest, changes)
