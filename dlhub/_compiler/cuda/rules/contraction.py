"""Products and convolutions with any combiner: a tile of totals for each block.

    for each slice of the terms:
        fetch the operands' next slice to registers
        multiply the slice that is in shared memory, into the totals
        move the fetched slice to shared memory
    for each band of the tile:
        move its totals to shared memory, and store each one's result

A sum of products of halves or bytes is multiplied on tensor cores, and all else in registers. If
the tiles are too few to fill a GPU, each has a block for each part of its terms, and a second
launch totals the parts. Tiles and parts depend on the sizes alone, so every run has the same bits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import kind_of
from dlhub._compiler.cuda.rules import points, reduction
from dlhub._compiler.cuda.rules.launching import (
    THREADS,
    barrier,
    coordinates,
    either,
    launch,
    rounded_up,
)
from dlhub._compiler.cuda.rules.products import registers, tensor_cores
from dlhub._compiler.cuda.rules.products.slices import Operand
from dlhub._compiler.cuda.rules.products.spans import Span, held
from dlhub._compiler.cuda.rules.products.tiles import PADDING, Places, Tile
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.stages import Axis, Stage, joint_extent
from dlhub._compiler.ir.writing import looped
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.dtypes import bits_of
from dlhub._compiler.tir.expressions import (
    INDEX,
    cast,
    constant,
    index,
    same,
    substituted,
    uses,
)
from dlhub._compiler.tir.nodes import children, dtype_of
from dlhub._compiler.transforms.narrowing import narrowed
from dlhub._compiler.transforms.rows import may_reorder, parts_of

_SMALL, _LARGE = 64, 128  # the sides of tiles
_MAX_WASTE = 16  # where under one in so many of the tiles' totals is used, a reduction is faster
_BLOCKS = 256  # about as many as a large GPU runs at once
_SLICES = 16  # the fewest that repay a part of their own, in a small tile
_Shape: TypeAlias = tuple[int, int]


def schedule(stage: Stage, capability: int, *, is_packed: bool) -> Stmt | None:
    """`capability` is the GPU's, such as 90. `is_packed` is whether the strides are as declared."""
    if not may_reorder(stage) or (found := Contraction.of(stage)) is None:
        return None
    product, count = _Product(stage, found, capability, is_packed), joint_extent(stage.axes)
    is_full = tirx.all(count > 0, product.area(product.shape(_SMALL)) <= count * _MAX_WASTE)
    return either(is_full, lambda: _in_tiles(product), lambda: reduction.schedule(stage))


class _Product:
    """A stage as rows by columns. The columns are the side along which its result lies."""

    def __init__(self, stage: Stage, found: Contraction, capability: int, is_packed: bool) -> None:
        self.stage, self._is_packed = stage, is_packed
        self.reduction, self.combiner, self.term, _ = parts_of(stage)
        # All the axes that only the column's operands use count as columns.
        columns = [
            a for a in stage.axes if uses(found.vectors, a.var) and not uses(found.scalars, a.var)
        ]
        sides = [(list(found.rows), found.scalars), (columns, found.vectors)]
        sides = sides[::-1] if stage.axes[-1] in found.rows else sides
        self.sides = [axes for axes, _ in sides]
        self._operands = [operands for _, operands in sides]
        self.batch = [axis for axis in stage.axes if axis not in (*found.rows, *columns)]
        # Only there does a term of zeros change nothing.
        self._is_sum_of_products = (
            self.combiner is Combiner.SUM
            and (kind_of(self.term) or type(self.term)) is tirx.Mul
            and len(operands := found.scalars + found.vectors) == len(children(self.term))
            and all(any(same(x, factor) for x in operands) for factor in children(self.term))
        )
        self._factors = self._for_tensor_cores(capability) if self._is_sum_of_products else []
        self.depth = tensor_cores.depth(self._factors[0]) if self._factors else registers.DEPTH
        self.slices = rounded_up(joint_extent(stage.reduced), self.depth)

    def _for_tensor_cores(self, capability: int) -> list[Expr]:
        """Its two factors in a dtype that those take, or nothing."""
        for dtype in tensor_cores.factor_types(dtype_of(self.term), capability):
            factors = [narrowed(operand, dtype) for (operand,) in self._operands]
            if all(factor is not None for factor in factors):
                return factors
        return []

    def shape(self, side: int) -> _Shape:
        """A tile of that side, or less where a size is fixed or more would not fit in registers."""
        is_light = self._is_sum_of_products and bits_of(dtype_of(self.term)) <= 32
        narrowest = tensor_cores.NARROWEST if self._factors else registers.SIDE

        def width(axes: Sequence[Axis]) -> int:
            enough = 1 << ((constant(joint_extent(axes)) or side) - 1).bit_length()
            return max(min(side if is_light else _SMALL, enough), narrowest)

        return width(self.sides[0]), width(self.sides[1])

    def tiles(self, shape: _Shape) -> list[Axis]:
        """Axes with a point for each tile."""
        pairs = zip(self.sides, shape, strict=True)
        return [*self.batch, *(Axis.new("tile", rounded_up(joint_extent(s), n)) for s, n in pairs)]

    def area(self, shape: _Shape) -> Expr:
        """How many totals the tiles have."""
        return joint_extent(self.tiles(shape)) * math.prod(shape)

    def most_parts(self, shape: _Shape) -> Expr:
        """A larger tile has more totals to hand on, so a part of it takes more terms."""
        return tirx.max(self.slices // (_SLICES * max(math.prod(shape) // _SMALL**2, 1)), 1)

    def tile(self, spans: Sequence[Span], terms: Span, places: Places) -> Tile:
        values = [[factor] for factor in self._factors] or self._operands
        sides = [
            [Operand(value, span, terms, self._is_packed) for value in own]
            for own, span in zip(values, spans, strict=True)
        ]
        if self._factors:
            return tensor_cores.tile(sides[0][0], sides[1][0], places)
        left = tirx.min(terms.left(index(-self.depth)), self.depth)
        count = self.depth if self._is_sum_of_products else left
        return registers.tile(self.combiner, self.term, sides, count, places)


def _in_tiles(product: _Product) -> Stmt:
    """Large tiles read less, so it takes those if they are enough and not much emptier."""
    stage, small, large = product.stage, product.shape(_SMALL), product.shape(_LARGE)
    is_large = tirx.const(False)
    if large != small:
        blocks = joint_extent(product.tiles(large)) * product.most_parts(large)
        is_full = product.area(large) * 3 <= product.area(small) * 4
        is_large = tirx.all(blocks >= _BLOCKS // 2, is_full)

    def wanted(shape: _Shape) -> Expr:
        room = _BLOCKS // tirx.max(joint_extent(product.tiles(shape)), 1)
        return tirx.max(tirx.min(room, product.most_parts(shape)), 1)

    count = tirx.if_then_else(is_large, wanted(large), wanted(small))
    length = tirx.max(rounded_up(product.slices, tirx.max(count, 1)), 1)
    part = Axis.new("part", tirx.max(rounded_up(product.slices, length), 1))
    parts = _parts(product, part, math.prod(large))
    tiles = either(
        is_large,
        lambda: _launch(product, large, part, length, parts),
        lambda: _launch(product, small, part, length, parts),
    )
    if constant(part.extent) == 1:
        return tiles
    update = product.combiner.combine(product.reduction.accumulator, parts.element)
    whole = replace(stage, reduction=replace(product.reduction, axes=(part,), update=update))
    totalling = either(part.extent > 1, lambda: points.schedule(whole))
    return tirx.stmt_seq(tirx.AllocBuffer(parts.buffer), tiles, totalling)


def _parts(product: _Product, part: Axis, largest: int) -> Stage:
    """What stores the total of a part. A tile has at most `largest` totals."""
    axes, total, place = product.stage.axes, product.reduction.accumulator, part.var
    for axis in axes:
        place = place * axis.extent + axis.var
    # A bound, since TVM would take minutes to simplify the exact size.
    most = joint_extent(product.stage.reduced) // (_SLICES * product.depth // 2)
    count, room = joint_extent(axes), _BLOCKS * largest
    size = count * (part.extent if constant(part.extent) else most)
    size = tirx.if_then_else(count * 2 <= room, tirx.min(size, room), index(0))
    return Stage(tirx.decl_buffer([size], dtype_of(total), "parts"), (place,), total, (part, *axes))


def _launch(product: _Product, shape: _Shape, part: Axis, length: Expr, parts: Stage) -> Stmt:
    """A block for each part of each tile. A part is `length` slices, or the rest."""
    tasks, stage = [part, *product.tiles(shape)], product.stage
    sides = zip(product.sides, tasks[-2:], shape, strict=True)
    spans = [Span(axes, tile.var * width, width) for axes, tile, width in sides]
    count = tirx.min(product.slices - part.var * length, length)
    count = product.slices if constant(part.extent) == 1 else count
    step = Axis.new("slice", count + 1)
    terms = Span(stage.reduced, (part.var * length + step.var) * product.depth, product.depth)

    def stored(total: Expr) -> Stmt:
        accumulator, total = product.reduction.accumulator, cast(total, dtype_of(product.term))
        whole = product.combiner.combine(product.reduction.initial, total)
        result = _store(stage, substituted(stage.value, {accumulator: whole}))
        if constant(part.extent) == 1:
            return result
        if constant(part.extent):
            return _store(parts, total)
        return tirx.IfThenElse(part.extent > 1, _store(parts, total), result)

    def body(block: Expr, thread: Expr) -> Stmt:
        places = Places(thread, ir.Var("band", INDEX), ir.Var("line", INDEX))
        tile = product.tile(spans, terms, places)
        fetch = tirx.stmt_seq(*(each.fetch for each in tile.copies))
        place = tirx.stmt_seq(*(each.place for each in tile.copies))
        one_slice = tirx.stmt_seq(
            tirx.IfThenElse(step.var < count, fetch, None),
            tirx.IfThenElse(step.var > 0, tile.multiply, None),
            barrier(),
            tirx.IfThenElse(step.var < count, place, None),
            barrier(),
        )
        nest = tirx.stmt_seq(
            *tile.setup,
            *(statement for each in tile.copies for statement in each.setup),
            looped([step], one_slice),
            _results(tile, spans[0], spans[1], places, stored),
        )
        holding, task = list[Stmt](), coordinates(tasks, block)
        if constant(joint_extent(tasks)) is None:
            holding, task = held(task)
        return tirx.stmt_seq(*holding, substituted(nest, task))

    return launch(joint_extent(tasks), body)


def _results(
    tile: Tile, rows: Span, columns: Span, places: Places, stored: Callable[[Expr], Stmt]
) -> Stmt:
    """`stored(total)` for each of a tile's totals. Each thread keeps to one column."""
    band = Axis(places.band, index(rows.width // tile.lines))
    at_once = THREADS // columns.width
    sweep, column = Axis.new("sweep", tile.lines // at_once), places.thread % columns.width
    holding, own_column = held(columns.inside(column))
    store = stored(tile.results[places.line * (columns.width + PADDING) + column])
    store = substituted(store, rows.inside(tile.row) | own_column)
    store = tirx.IfThenElse(tirx.all(rows.has(tile.row), columns.has(column)), store, None)
    store = substituted(store, {places.line: sweep.var * at_once + places.thread // columns.width})
    one_band = tirx.stmt_seq(tile.spill, barrier(), looped([sweep], store), barrier())
    return tirx.stmt_seq(*holding, looped([band], one_band))


def _store(stage: Stage, value: Expr) -> Stmt:
    return tirx.BufferStore(stage.buffer, value, list(stage.indices))
