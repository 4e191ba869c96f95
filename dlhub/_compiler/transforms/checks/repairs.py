"""Rewrites that make a doubtful claim true, where a refusal would be needless."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr, IrNode, Stmt
from dlhub._compiler.tir.nodes import dtype_of, find
from dlhub._compiler.transforms.checks.claims import Claim, Claims
from dlhub._compiler.transforms.checks.context import Guard
from dlhub._compiler.transforms.checks.integers import COMPARISONS, DIVISIONS, widened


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
        for frame in claim.context.frames:
            if isinstance(frame, Guard) and frame.eager is not None:
                repairs[frame.eager] = _lazy
        if claim.user is not None and _is_product_of_loops(claim):
            repairs[claim.user] = _in_int64
    if not repairs:
        return claims.function

    def repair(node: IrNode) -> IrNode:
        return repairs[node](node) if node in repairs else node

    kinds = tuple({type(node) for node in repairs})
    return tvm_ffi.structural_map(claims.function, (kinds, repair), order="pre")


def _is_product_of_loops(claim: Claim) -> bool:
    """A product of sizes alone may also be a buffer's size, which must keep its form."""
    moves = any(claim.context.definition(var) for var in find(claim.value, ir.Var))
    return moves and bool(find(claim.value, tirx.Mul))


def _lazy(node: IrNode) -> Expr:
    """A choice that evaluates only the part that it takes."""
    if isinstance(node, tirx.Select):
        return tirx.if_then_else(node.condition, node.true_value, node.false_value)
    known = tirx.const(isinstance(node, tirx.Or), "bool")
    return tirx.if_then_else(node.a, *((known, node.b) if known.value else (node.b, known)))


def _in_int64(node: IrNode) -> Expr:
    if isinstance(node, tirx.Cast):
        return widened(node.value).astype(dtype_of(node))
    if isinstance(node, COMPARISONS):
        return type(node)(widened(node.a), widened(node.b))
    return widened(node).astype(dtype_of(node))
