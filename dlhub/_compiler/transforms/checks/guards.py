"""Doubtful claims as conditions inside the computation, for a GPU, whose host sees no array.

    y[i] = table[ids[i]]

becomes

    y[i] = table[ids[i]] if within(ids[i], n, "an index must be ...") else 0

and a store is left out. `within` reports each failure, and a later call raises it.
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.dtypes import limits
from dlhub._compiler.tir.expressions import index, wide
from dlhub._compiler.tir.nodes import children, dtype_of, is_pure, with_children
from dlhub._compiler.transforms.checks import refusals
from dlhub._compiler.transforms.checks.claims import Claim, ClaimKind

WITHIN = "dlhub_within"  # (value, length, message): whether 0 <= value < length


def guarded(name: str, function: tirx.PrimFunc, claims: Sequence[Claim]) -> tirx.PrimFunc:
    """`function`, in which no load, store or division runs unless its claims hold."""
    sites: dict[IrNode, list[Claim]] = {}
    for claim in claims:
        if claim.site is not None and is_pure(claim.value):
            sites.setdefault(claim.site, []).append(claim)

    def rewritten(root: IrNode) -> IrNode:
        return tvm_ffi.structural_mutate(root, [(kinds, visit), (ir.Var, lambda var, _: var)])

    def visit(node: IrNode, mutator: tvm_ffi.StructuralMutator) -> IrNode:
        if node not in sites:
            return mutator.default_mutate(node)
        tests = (_within(name, claim, rewritten(claim.value)) for claim in sites[node])
        holds = tirx.all(*{str(test): test for test in tests}.values())
        if isinstance(node, tirx.BufferStore):
            store = tirx.BufferStore(node.buffer, rewritten(node.value), rewritten(node.indices))
            return tirx.IfThenElse(holds, store, None)
        inner = with_children(node, list(map(rewritten, children(node))))
        return tirx.if_then_else(holds, inner, _zero(dtype_of(node)))

    kinds = tuple({type(site) for site in sites})
    return function.with_body(rewritten(function.body)) if sites else function


def _within(name: str, claim: Claim, value: Expr) -> Expr:
    value, length = wide(value), claim.length
    if claim.kind in (ClaimKind.DIVISOR, ClaimKind.REQUIRED):
        value, length = index(tirx.EQ(value, index(0))), index(1)
    elif claim.kind is ClaimKind.INT32:
        value, length = value - limits("int32")[0], index(2**32)
    return tirx.call_pure_extern("bool", WITHIN, value, length, refusals.reported(name, claim))


def _zero(dtype: str) -> Expr:
    scalar, _, lanes = dtype.partition("x")
    zero = tirx.const(0, scalar)
    return tirx.Broadcast(zero, int(lanes)) if lanes else zero
