"""The simple schedule that any loops can have on a GPU.

Each outermost statement is a launch. It has a thread for each turn of the loops whose turns are
independent, or else one thread, which runs the statement as it is written.
"""

import math
from collections.abc import Iterator, Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import is_independent, is_transparent
from dlhub._compiler.cpu.schedule.program import without_blocks
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.indices import (
    INDEX,
    constant,
    index,
    loads_in,
    product,
    substituted,
    uses,
    wide,
    with_accesses,
    with_loads,
)
from dlhub._compiler.tir.nodes import assigned_once, buffers_in, dtype_of, find, is_pure

ON_HOST = "dlhub.on_host"  # a loop with this annotation has its launches inside it
_THREADS = 256
_MAX_LOCAL = 1024  # elements of a buffer that a thread has to itself


def scheduled(function: tirx.PrimFunc) -> tirx.PrimFunc:
    plain = without_blocks(function)
    owners = {*plain.params, *(node.buffer for node in find(plain.body, tirx.AllocBuffer))}
    body = _on_host(plain.body, has_views=not owners.issuperset(buffers_in(plain.body)))
    return plain.with_body(body).with_attr("s_tir", True)


def _on_host(body: Stmt, *, has_views: bool) -> Stmt:
    statements = []
    for part in _parts(_without_named_sizes(body)):
        if isinstance(part, tirx.IfThenElse) and not loads_in(part.condition):
            cases = (part.then_case, part.else_case)
            branches = (case and _on_host(case, has_views=has_views) for case in cases)
            statements.append(tirx.IfThenElse(part.condition, *branches))
        elif isinstance(part, tirx.For) and ON_HOST in part.annotations:
            statements.append(_nested([part], _on_host(part.body, has_views=has_views)))
        elif _touches_memory(part):
            statements += _launch(*_shared_out(part, has_views=has_views))
        else:
            statements.append(part)
    return tirx.stmt_seq(*statements)


def _touches_memory(statement: Stmt) -> bool:
    if isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer):
        return False
    return bool(buffers_in(statement))


def _without_named_sizes(body: Stmt) -> list[Stmt]:
    """The statements of `body`, with each variable such as `half = n // 2` written out."""
    statements, names = list(tirx.stmt_list(body)), assigned_once(body)
    for position in range(len(statements)):
        store = statements[position]
        is_name = isinstance(store, tirx.BufferStore) and store.buffer in names
        if is_name and is_pure(store.value) and not loads_in(store.value):
            statements = [_written_out(statement, store) for statement in statements]
    return statements


def _written_out(statement: Stmt, store: Stmt) -> Stmt:
    is_definition = isinstance(statement, tirx.AllocBuffer | tirx.BufferStore)
    if is_definition and statement.buffer.same_as(store.buffer):
        return tirx.Evaluate(0)
    return with_loads(statement, store.buffer, lambda load: store.value)


def _parts(statements: Sequence[Stmt]) -> Iterator[Stmt]:
    """What a launch declares ends with it, so the statements that share that stay together."""
    start = end = 0
    for position, statement in enumerate(statements):
        declared = _declared_by(statement)
        if declared is not None and (start < position or _needs_a_thread(statement)):
            end = max(end, *(i for i, each in enumerate(statements) if uses(each, declared)))
        if position >= end:
            yield tirx.stmt_seq(*statements[start : position + 1])
            start = position + 1


def _declared_by(statement: Stmt) -> IrNode | None:
    if isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer):
        return statement.buffer
    return statement.var if isinstance(statement, tirx.Bind) else None


def _needs_a_thread(declaration: Stmt) -> bool:
    if isinstance(declaration, tirx.AllocBuffer):
        return bool(declaration.buffer.ty.storage_scope != "global")
    return bool(loads_in(declaration))


def _shared_out(nest: Stmt, *, has_views: bool) -> tuple[list[Stmt], Stmt]:
    """The loops to share out among threads, and the rest of `nest`, which each thread runs."""
    loops: list[Stmt] = []
    while isinstance(nest, tirx.For) and _is_rectangular(nest, loops):
        loops.append(nest)
        nest = nest.body
    is_provable = not has_views and is_transparent(nest)
    shared: list[Stmt] = []
    kept: list[Stmt] = []
    for position, loop in enumerate(loops):
        is_declared = loop.kind == tirx.ForKind.PARALLEL and not kept
        outermost = _nested([loop, *kept, *loops[position + 1 :]], nest)
        is_free = is_declared or (is_provable and is_independent(outermost))
        (shared if is_free else kept).append(loop)
    return shared, tvm_ffi.structural_map(_nested(kept, nest), (tirx.For, _serial))


def _is_rectangular(loop: Stmt, outer: Sequence[Stmt]) -> bool:
    bounds = [loop.min, loop.extent]
    is_fixed = not loads_in(bounds) and not uses(bounds, *(each.loop_var for each in outer))
    return is_fixed and (loop.step is None or constant(loop.step) == 1)


def _nested(loops: Sequence[Stmt], body: Stmt) -> Stmt:
    for loop in reversed(loops):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)
    return body


def _serial(loop: Stmt) -> Stmt:
    kind = tirx.ForKind.SERIAL
    return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, step=loop.step)


def _launch(loops: Sequence[Stmt], body: Stmt) -> list[Stmt]:
    """The scratch memory that it needs, and then the launch."""
    extents = [tirx.max(wide(loop.extent), index(0)) for loop in loops]
    count, threads = product(extents), index(_THREADS if loops else 1)
    block, thread = ir.Var("block", INDEX), ir.Var("thread", INDEX)
    turn = rest = block * threads + thread
    scratch, body = _with_private_buffers(body, turn, count)
    values = {}
    for loop, extent in zip(reversed(loops), reversed(extents), strict=True):
        digit = rest if loop is loops[0] else tirx.truncmod(rest, extent)
        values[loop.loop_var] = (wide(loop.min) + digit).astype(dtype_of(loop.loop_var))
        rest = tirx.truncdiv(rest, tirx.max(extent, index(1)))
    body = tirx.IfThenElse(turn < count, substituted(body, values), None)
    body = _bound(thread, threads, "threadIdx.x", body)
    blocks = (count + threads - 1) // threads
    return [*map(tirx.AllocBuffer, scratch), _bound(block, blocks, "blockIdx.x", body)]


def _bound(variable: Expr, extent: Expr, tag: str, body: Stmt) -> Stmt:
    axis = tirx.IterVar(None, ir.Var(tag, INDEX), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(variable, index(0), extent, tirx.ForKind.THREAD_BINDING, body, axis)


def _with_private_buffers(body: Stmt, turn: Expr, count: Expr) -> tuple[list[Buffer], Stmt]:
    """A thread can allocate only a little, of a fixed size. For more it gets a row of scratch."""
    small, rows = {}, {}
    for buffer in (node.buffer for node in find(body, tirx.AllocBuffer)):
        shape, dtype = list(buffer.ty.shape), buffer.ty.dtype
        if math.prod(constant(size) or math.inf for size in shape) > _MAX_LOCAL:
            rows[buffer] = tirx.decl_buffer([count, *map(wide, shape)], dtype, buffer.name)
        elif buffer.ty.storage_scope != "local":
            small[buffer] = tirx.decl_buffer(shape, dtype, buffer.name, scope="local")

    def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        return (rows[buffer], [turn, *map(wide, indices)]) if buffer in rows else (buffer, indices)

    def kept(allocation: Stmt) -> Stmt:
        return tirx.Evaluate(0) if allocation.buffer in rows else allocation

    body = tvm_ffi.structural_map(with_accesses(body, place), (tirx.AllocBuffer, kept))
    return list(rows.values()), substituted(body, small)
