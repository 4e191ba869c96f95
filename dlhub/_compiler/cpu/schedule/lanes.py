"""Runs neighbouring slices in step, one in each lane of a vector.

    at each i:                              for each 8 rows from i:
        total = 1                               total[0:8] = 1
        for k in range(n):            ->        for k in range(n):
            total = total * x[i, k]                 total[0:8] = total[0:8] * x[i : i + 8, k]
        y[i] = total                            y[i : i + 8] = total[0:8]

Each slice does what it did, in the same order. So this serves any loops that take the same course
in every slice: scans, scatters, and reductions with any combiner.
"""

import itertools

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.linear import step_of
from dlhub._compiler.cpu.schedule.processor import Processor, fits_vectors
from dlhub._compiler.cpu.schedule.slices import Slice
from dlhub._compiler.ir.stages import Axis, joint_extent
from dlhub._compiler.ir.writing import local_buffer, looped
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import (
    constant,
    index,
    loads_in,
    product,
    simplified,
    substituted,
    uses,
    with_accesses,
)
from dlhub._compiler.tir.nodes import dtype_of, find

# A strip is the slices that one task takes, where their elements lie side by side.
_MIN_STRIP, _MAX_STRIP = 64, 1024
_FEW_TASKS = 8
_SHARED_STRIP = 128  # a narrower one costs more in memory's speed than another thread gains
_CACHED = 1 << 16  # the elements of a strip's own buffers that stay in the cache


def run_in_step(whole: Slice) -> bool:
    """Whether neighbours along its last axis take the same course, and store side by side."""
    varying = _varying(whole)
    loops, branches = find(whole.body, tirx.For), find(whole.body, tirx.IfThenElse)
    stores, point = find(whole.body, tirx.BufferStore), whole.axes[-1].var
    places = [i for store in stores for i in store.indices if not i.same_as(point)]
    course = [[loop.extent for loop in loops], [each.condition for each in branches], places]
    values = [[x.value, x.buffer[tuple(x.indices)]] for x in stores]
    values += [name.value for name in find(whole.body, tirx.Bind)]
    return not uses(course, *varying) and all(map(fits_vectors, values))


def in_lanes(whole: Slice, cpu: Processor) -> Stmt:
    """The loops for all the slices. They must `run_in_step`."""
    return _in_strips(whole, cpu) if _lie_side_by_side(whole) else across_rows(whole, cpu)


def across_rows(whole: Slice, cpu: Processor) -> Stmt:
    """A task takes one vector of slices. Those that are left over run one by one."""
    *outer, axis = whole.axes
    lanes = cpu.bits // 32
    vectors = simplified(tirx.max(axis.extent, 0) // lanes)
    task = Axis.new(axis.var.name, simplified(axis.extent - vectors * (lanes - 1)))
    together = _Lanes(whole, task.position * lanes, lanes).body
    alone = substituted(whole.body, {axis.var: task.position + vectors * (lanes - 1)})
    if constant(vectors) == 0 or constant(simplified(axis.extent % lanes)) == 0:
        body = alone if constant(vectors) == 0 else together
    else:
        body = tirx.IfThenElse(task.position < vectors, together, alone)
    return looped([*outer, task], body, cpu.outer_loop)


def across_enough_rows(whole: Slice, cpu: Processor) -> Stmt:
    """The same in half the code, for at least one vector of slices that store each element once.

    The last vector ends at the last slice, and so stores again some of what the one before it does.
    """
    *outer, axis = whole.axes
    if not whole.only_stores:
        return across_rows(whole, cpu)
    task, lane, _ = axis.split(cpu.bits // 32)
    first = tirx.min(task.position * lane.extent, axis.extent - lane.extent)
    return looped([*outer, task], _Lanes(whole, first, int(lane.extent)).body, cpu.outer_loop)


def _in_strips(whole: Slice, cpu: Processor) -> Stmt:
    """Strips as wide as leaves work for the threads, and keeps their own buffers in the cache."""
    *outer, axis = whole.axes
    sizes = [product(node.buffer.ty.shape) for node in find(whole.body, tirx.AllocBuffer)]
    width = _CACHED // tirx.max(sum(sizes, index(0)), 1)
    if cpu.threads:
        share = axis.extent * joint_extent(outer) // _FEW_TASKS
        width = tirx.min(width, tirx.max(share, _SHARED_STRIP))
    width = tirx.min(tirx.max(width // _MIN_STRIP, 1) * _MIN_STRIP, _MAX_STRIP)
    width, start = simplified(tirx.min(width, tirx.max(axis.extent, 1))), []
    if constant(width) is None:
        start = [tirx.Bind(name := ir.Var("width", width.ty), width)]
        width = name
    strip, within, _ = axis.blocks(width)
    body = _Lanes(whole, strip.position * width, cpu.bits // 32, within.extent, width).body
    return tirx.stmt_seq(*start, looped([*outer, strip], body, cpu.outer_loop))


def _lie_side_by_side(whole: Slice) -> bool:
    """Whether most of what its loops go through does."""
    point, loops = whole.axes[-1].var, find(whole.body, tirx.For)
    stored = [store.buffer[tuple(store.indices)] for store in find(loops, tirx.BufferStore)]
    variables = [loop.loop_var for loop in loops]
    steps = [step_of(x, point) for x in (*stored, *loads_in(loops)) if uses(x, *variables)]
    return 2 * steps.count(1) > len(steps) - steps.count(0)


def _varying(whole: Slice) -> set[Expr]:
    """The variables and the buffers that differ from one slice to the next."""
    found = {whole.axes[-1].var, *(node.buffer for node in find(whole.body, tirx.AllocBuffer))}
    for name in find(whole.body, tirx.Bind):
        found |= {name.var} if uses(name.value, *found) else set()
    return found


class _Lanes:
    """The `body` of the slices from `first` on: one vector of them, or `count` of up to `width`."""

    def __init__(
        self, whole: Slice, first: Expr, lanes: int, count: Expr = None, width: Expr = None
    ) -> None:
        self._point, self._first = whole.axes[-1].var, first
        self._lanes, self._count = lanes, index(lanes) if count is None else count
        body = _with_names_stored(whole.body, _varying(whole))
        self._wide: dict[Buffer, Buffer] = {}
        for buffer in (node.buffer for node in find(body, tirx.AllocBuffer)):
            shape, scope = [*map(index, buffer.ty.shape)], buffer.ty.storage_scope
            if width is None:
                shape.append(index(lanes))
            else:
                shape.append(index(constant(width) or _MAX_STRIP) if scope == "local" else width)
            self._wide[buffer] = tirx.decl_buffer(shape, dtype_of(buffer), buffer.name, scope=scope)
        self.body = self._spread(body)

    def _spread(self, node: Stmt) -> Stmt:
        parts = list[Stmt]()
        for is_store, group in itertools.groupby(tirx.stmt_list(node), _is_store):
            run = list(group)
            parts += [self._stores(run)] if is_store else map(self._around, run)
        return tirx.stmt_seq(*parts)

    def _around(self, node: Stmt) -> Stmt:
        if isinstance(node, tirx.For):
            return looped([Axis(node.loop_var, node.extent)], self._spread(node.body))
        if isinstance(node, tirx.IfThenElse):
            cases = (each and self._spread(each) for each in (node.then_case, node.else_case))
            return tirx.IfThenElse(node.condition, *cases)
        is_allocation = isinstance(node, tirx.AllocBuffer)
        return tirx.AllocBuffer(self._wide[node.buffer]) if is_allocation else node

    def _stores(self, stores: list[Stmt]) -> Stmt:
        """Whole vectors, and then single elements. A masked store would take as long."""
        vector = Axis.new("vector", simplified(self._count // self._lanes))
        rest, loops = Axis.new("rest", simplified(self._count % self._lanes)), []
        if constant(vector.extent) != 0:
            lane = Axis.new("lane", self._lanes)
            place = vector.position * self._lanes + lane.var
            each = (looped([lane], self._at(x, place), tirx.ForKind.VECTORIZED) for x in stores)
            loops.append(looped([vector], tirx.stmt_seq(*each)))
        if constant(rest.extent) != 0:
            place = vector.extent * self._lanes + rest.var
            loops.append(looped([rest], tirx.stmt_seq(*(self._at(x, place) for x in stores))))
        return tirx.stmt_seq(*loops) if loops else tirx.Evaluate(0)

    def _at(self, store: Stmt, slot: Expr) -> Stmt:
        def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
            is_own = buffer in self._wide
            return (self._wide[buffer], [*indices, slot]) if is_own else (buffer, indices)

        return substituted(with_accesses(store, place), {self._point: self._first + slot})


def _is_store(node: Stmt) -> bool:
    return isinstance(node, tirx.BufferStore)


def _with_names_stored(body: Stmt, varying: set[Expr]) -> Stmt:
    """`body` with a buffer for each name that varies, since a vector loop holds only a store."""
    names = [name.var for name in find(body, tirx.Bind) if name.var in varying]
    held = {name: local_buffer(name.name, dtype_of(name), 1) for name in names}

    def stored(name: Stmt) -> Stmt:
        is_held = name.var in held
        return tirx.BufferStore(held[name.var], name.value, [index(0)]) if is_held else name

    body = tvm_ffi.structural_map(body, (tirx.Bind, stored))
    body = substituted(body, {name: buffer[index(0)] for name, buffer in held.items()})
    return tirx.stmt_seq(*map(tirx.AllocBuffer, held.values()), body)
