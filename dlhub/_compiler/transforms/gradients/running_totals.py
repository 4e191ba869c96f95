"""Finds `topi.cumsum` and `topi.cumprod` in a PrimFunc, and writes them as plain recurrences.

Before:  y[(i * m + k + 1) // m, (i * m + k + 1) % m] = y[(i * m + k) // m, (i * m + k) % m] + ...
After:   y[i, k] = y[i, k - 1] + x[i, k] if k > 0 else x[i, k]

A block is taken for one of them only if topi writes the very same statement for its two buffers.
"""

import itertools
import operator

import tvm_ffi
from tvm import s_tir, te, tirx, topi

from dlhub._compiler.ops.loops import assign, for_each
from dlhub._compiler.ops.shapes import replaced, unflattened
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import same, substituted, wide
from dlhub._compiler.tir.nodes import buffers_in, dtype_of, find
from dlhub._compiler.tir.rewrites import with_block_parts
from dlhub._compiler.transforms.normal_form import normalized

# By how its block's name starts: topi's function, its operator, and that one's identity.
_TOTALS = {"cumsum": (topi.cumsum, operator.add, 0), "cumprod": (topi.cumprod, operator.mul, 1)}


def with_plain_totals(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return tvm_ffi.structural_map(function, (s_tir.SBlock, _rewritten))


def _rewritten(block: Stmt) -> Stmt:
    kind = block.name_hint.partition("_generic")[0]
    written = {store.buffer for store in find(block.body, tirx.BufferStore)}
    read = set(buffers_in(block.body)) - written
    if kind not in _TOTALS or len(written) != 1 or len(read) != 1:
        return block
    (x,), (y,) = read, written
    for axis, exclusive in itertools.product([*range(len(x.ty.shape)), None], (False, True)):
        source = te.placeholder(list(x.ty.shape), dtype_of(x))
        total = _TOTALS[kind][0](source, axis, dtype_of(y), exclusive)
        model = normalized(kind, te.create_prim_func([source, total]))
        (body,) = (b.body for b in find(model.body, s_tir.SBlock) if b.name_hint != "root")
        if same(substituted(body, dict(zip(model.params, (x, y), strict=True))), block.body):
            return with_block_parts(block, body=_recurrence(kind, x, y, axis, exclusive=exclusive))
    return block


def _recurrence(kind: str, x: Buffer, y: Buffer, axis: int | None, *, exclusive: bool) -> Stmt:
    _, combine, identity = _TOTALS[kind]
    along, shape = axis or 0, list(map(wide, x.ty.shape))

    def term(*i: Expr) -> Expr:
        place = unflattened(i[0], shape) if axis is None else list(i)
        return tirx.BufferLoad(x, place).astype(dtype_of(y))

    def element(*i: Expr) -> Stmt:
        before = replaced(i, along, i[along] - 1)
        first = tirx.const(identity, dtype_of(y)) if exclusive else term(*i)
        later = combine(tirx.BufferLoad(y, before), term(*(before if exclusive else i)))
        return assign(y, i, tirx.if_then_else(i[along] > 0, later, first))

    return for_each(list(map(wide, y.ty.shape)), element)
