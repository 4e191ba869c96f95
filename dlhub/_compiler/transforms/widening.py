"""Gives a sum of narrow floats a float32 total. A bfloat16 total of ones would stop at 256.

Before:  y[i] = y[i] + a[i, k] * b[k]
After:   total[i] = total[i] + float32(a[i, k]) * float32(b[k]), and then y[i] = bfloat16(total[i])
"""

from tvm import ir, s_tir, te, tirx

from dlhub._compiler.arithmetic.sealing import accumulated
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.dtypes import is_narrow_float, lanes_of
from dlhub._compiler.tir.indices import are_equal, constant, substituted
from dlhub._compiler.tir.nodes import dtype_of, is_reduced
from dlhub._compiler.tir.rewrites import with_block_parts


def with_float32_totals(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """It changes the reduction blocks that fill a buffer, and that have not been scheduled."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.iter_values:
        return function
    statements, totals = [], []
    for nest in tirx.stmt_list(root.block.body):
        loops, inner = list[Stmt](), nest
        while isinstance(inner, tirx.For) and inner.kind == tirx.ForKind.SERIAL:
            loops, inner = [*loops, inner], inner.body
        if not _is_narrow_sum(inner):
            statements.append(nest)
            continue
        buffer = inner.block.body.buffer
        totals.append(total := tirx.decl_buffer(buffer.ty.shape, "float32", f"{buffer.name}_total"))
        nest = s_tir.SBlockRealize(inner.iter_values, inner.predicate, _into(total, inner.block))
        for loop in reversed(loops):
            nest = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, nest, step=loop.step)
        statements += [nest, _rounding(total, buffer)]
    if not totals:
        return function
    buffers = [*root.block.alloc_buffers, *totals]
    block = with_block_parts(root.block, body=tirx.stmt_seq(*statements), alloc_buffers=buffers)
    return function.with_body(s_tir.SBlockRealize([], root.predicate, block))


def _is_narrow_sum(node: Stmt) -> bool:
    if not isinstance(node, s_tir.SBlockRealize) or constant(node.predicate) != 1:
        return False
    store, start = node.block.body, node.block.init
    if not isinstance(store, tirx.BufferStore) or not isinstance(start, tirx.BufferStore):
        return False
    dtype = dtype_of(store.buffer)
    spatial = [axis for axis in node.block.iter_vars if not is_reduced(axis)]
    extents = {axis.var: axis.dom.extent for axis in spatial if constant(axis.dom.min) == 0}
    moving = [place for place in store.indices if constant(place) is None]
    return (
        is_narrow_float(dtype)
        and lanes_of(dtype) == 1
        and isinstance(store.value, tirx.Add)
        and accumulated(store) is not None
        and all(isinstance(value, ir.Var | tirx.IntImm) for value in node.iter_values)
        and len(set(moving)) == len(moving)
        and all(
            constant(size) == 1 or (place in extents and are_equal(extents[place], size))
            for place, size in zip(store.indices, store.buffer.ty.shape, strict=True)
        )
    )


def _into(total: Buffer, block: IrNode) -> IrNode:
    """The block with `total` in place of the buffer that it sums into."""
    store, start = block.body, block.init
    term = accumulated(store)
    wide = tirx.Mul(_wide(term.a), _wide(term.b)) if isinstance(term, tirx.Mul) else _wide(term)
    body = tirx.BufferStore(total, tirx.Add(total[tuple(store.indices)], wide), store.indices)
    init = tirx.BufferStore(total, _wide(start.value), start.indices)
    writes = [tirx.BufferRegion(total, region.region) for region in block.writes]
    return with_block_parts(block, body=body, init=init, writes=writes)


def _wide(value: Expr) -> Expr:
    is_zero = isinstance(value, tirx.FloatImm) and value.value == 0
    return tirx.const(value.value, "float32") if is_zero else tirx.Cast("float32", value)


def _rounding(total: Buffer, buffer: Buffer) -> Stmt:
    source = te.placeholder(total.ty.shape, "float32")
    result = te.compute(source.shape, lambda *i: source(*i).astype(dtype_of(buffer)), total.name)
    function = te.create_prim_func([source, result])
    has_root = not function.body.iter_values
    nest = function.body.block.body if has_root else function.body
    return substituted(nest, dict(zip(function.params, (total, buffer), strict=True)))
