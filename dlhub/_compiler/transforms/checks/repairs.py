"""Rewrites that make a doubtful claim true, where a refusal would be needless."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import COMPARISONS, DIVISIONS, wide
from dlhub._compiler.tir.nodes import dtype_of, find, is_integer
from dlhub._compiler.transforms.checks.claims import Claim, Claims


def with_plain_whiles(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each `while` that indexes or divides in its condition does so in its body, by a statement."""

    def plain(loop: IrNode) -> Stmt:
        loads = [load for load in find(loop.condition, ir.TensorLoad) if find(load.indices, ir.Var)]
        if not loads and not find(loop.condition, *DIVISIONS):
            return loop
        leave = tirx.IfThenElse(tirx.Not(loop.condition), tirx.Evaluate(tirx.break_loop()), None)
        return tirx.While(tirx.const(True, "bool"), tirx.stmt_seq(leave, loop.body))

    return tvm_ffi.structural_map(function, (tirx.While, plain))


def repaired(claims: Claims) -> tirx.PrimFunc:
    repairs = {}
    for claim in claims.doubtful:
        for frame in claim.scope.frames:
            if frame in claims.choices:
                repairs[claims.choices[frame]] = _lazy
        if claim.user is not None and _is_product_of_loops(claim):
            repairs[claim.user] = _in_int64
    if not repairs:
        return claims.function

    def repair(node: IrNode) -> IrNode:
        if isinstance(node, ir.TensorLoad | tirx.BufferStore):
            users = {x for x in find(node.indices, *kinds) if repairs.get(x) is _in_int64}
            return _with_wide_indices(node) if users else node
        return repairs[node](node) if node in repairs else node

    kinds = (*{type(node) for node in repairs}, ir.TensorLoad, tirx.BufferStore)
    return tvm_ffi.structural_map(claims.function, (kinds, repair), order="pre")


def _is_product_of_loops(claim: Claim) -> bool:
    """A product of sizes alone may also be a buffer's size, which must keep its form."""
    moves = any(claim.scope.definition(var) for var in find(claim.value, ir.Var))
    return moves and bool(find(claim.value, tirx.Mul))


def _lazy(node: IrNode) -> Expr:
    """A choice that evaluates only the part that it takes."""
    if isinstance(node, tirx.Select):
        return tirx.if_then_else(node.condition, node.true_value, node.false_value)
    known = tirx.const(isinstance(node, tirx.Or), "bool")
    return tirx.if_then_else(node.a, *((known, node.b) if known.value else (node.b, known)))


def _with_wide_indices(access: IrNode) -> IrNode:
    """All of each index, since a cast in the middle of one would hide how it moves."""
    indices = [wide(each) if is_integer(each) else each for each in access.indices]
    if isinstance(access, ir.TensorLoad):
        return tirx.BufferLoad(access.source, indices)
    return tirx.BufferStore(access.buffer, access.value, indices)


def _in_int64(node: IrNode) -> Expr:
    if isinstance(node, tirx.Cast):
        return wide(node.value).astype(dtype_of(node))
    if isinstance(node, COMPARISONS):
        return type(node)(wide(node.a), wide(node.b))
    return wide(node).astype(dtype_of(node))
