"""The simple schedule that any loops can have on a GPU.

Each outermost statement is a launch. It has a thread for each iteration of its independent outer
loops, and runs the rest as it is written.
"""

import math
from collections.abc import Iterator, Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import independent_loops, is_transparent
from dlhub._compiler.cuda.forms.loops import nested, outer_loops
from dlhub._compiler.cuda.rules.launching import THREADS, coordinates, launch, rounded_up
from dlhub._compiler.ir.reading import without_named_sizes
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.blocks import has_views, without_blocks
from dlhub._compiler.tir.expressions import (
    INDEX,
    constant,
    index,
    loads_in,
    product,
    substituted,
    uses,
    wide,
    with_accesses,
)
from dlhub._compiler.tir.nodes import buffers_in, find
from dlhub._compiler.tir.scopes import Loop

_MAX_LOCAL = 1024  # elements of a buffer that a thread has to itself


def scheduled(function: tirx.PrimFunc) -> tirx.PrimFunc:
    plain = without_blocks(function)
    body = _on_host(plain.body, has_views=has_views(plain))
    return plain.with_body(body).with_attr("s_tir", True)


def launches_of(statement: Stmt) -> Stmt:
    """One statement of a function that has no views."""
    return _on_host(statement, has_views=False)


def _on_host(body: Stmt, *, has_views: bool) -> Stmt:
    statements = []
    for part in _parts(without_named_sizes(body)):
        if isinstance(part, tirx.IfThenElse) and not loads_in(part.condition):
            cases = (part.then_case, part.else_case)
            branches = (case and _on_host(case, has_views=has_views) for case in cases)
            statements.append(tirx.IfThenElse(part.condition, *branches))
        elif _touches_memory(part):
            statements += _launch(*_shared_out(part, has_views=has_views))
        else:
            statements.append(part)
    return tirx.stmt_seq(*statements)


def _touches_memory(statement: Stmt) -> bool:
    if isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer):
        return False
    return bool(buffers_in(statement))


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


def _shared_out(nest: Stmt, *, has_views: bool) -> tuple[list[Loop], Stmt]:
    """The loops to share out among threads, and the rest of `nest`, which each thread runs."""
    loops = outer_loops(nest)
    nest = loops[-1].body if loops else nest
    is_provable = not has_views and is_transparent(nest)
    independent = independent_loops(nested(loops, nest)) if is_provable else set()
    shared: list[Stmt] = []
    kept: list[Stmt] = []
    for loop in loops:
        is_declared = loop.kind == tirx.ForKind.PARALLEL and not kept
        (shared if is_declared or loop.loop_var in independent else kept).append(loop)
    threaded = [Loop(loop.loop_var, loop.extent, loop.min) for loop in shared]
    return threaded, tvm_ffi.structural_map(nested(kept, nest), (tirx.For, _serial))


def _serial(loop: Stmt) -> Stmt:
    kind = tirx.ForKind.SERIAL
    return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, step=loop.step)


def _launch(loops: Sequence[Loop], body: Stmt) -> list[Stmt]:
    """The scratch memory that it needs, and then the launch."""
    count = product(tirx.max(wide(loop.extent), index(0)) for loop in loops)
    point, threads = ir.Var("point", INDEX), THREADS if loops else 1
    scratch, body = _with_private_buffers(body, point, count)
    body = tirx.IfThenElse(point < count, substituted(body, coordinates(loops, point)), None)

    def of_thread(block: Expr, thread: Expr) -> Stmt:
        return substituted(body, {point: block * threads + thread})

    return [*map(tirx.AllocBuffer, scratch), launch(rounded_up(count, threads), of_thread, threads)]


def _with_private_buffers(body: Stmt, point: Expr, count: Expr) -> tuple[list[Buffer], Stmt]:
    """A thread can allocate only a little, of a fixed size. For more it gets a row of scratch."""
    small, rows = {}, {}
    for buffer in (node.buffer for node in find(body, tirx.AllocBuffer)):
        shape, dtype = list(buffer.ty.shape), buffer.ty.dtype
        if math.prod(constant(size) or math.inf for size in shape) > _MAX_LOCAL:
            rows[buffer] = tirx.decl_buffer([count, *map(wide, shape)], dtype, buffer.name)
        elif buffer.ty.storage_scope != "local":
            small[buffer] = tirx.decl_buffer(shape, dtype, buffer.name, scope="local")

    def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        return (rows[buffer], [point, *map(wide, indices)]) if buffer in rows else (buffer, indices)

    def kept(allocation: Stmt) -> Stmt:
        return tirx.Evaluate(0) if allocation.buffer in rows else allocation

    body = tvm_ffi.structural_map(with_accesses(body, place), (tirx.AllocBuffer, kept))
    return list(rows.values()), substituted(body, small)
