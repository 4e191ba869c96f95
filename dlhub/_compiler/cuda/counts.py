"""Counts that the host works out once for a call, so that no thread has to.

Before:  for sweep in range((max(m, 0) + 255) // 256): ...
After:   count = (max(m, 0) + 255) // 256;  for sweep in range(count): ...
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.names import named
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import DIVISIONS, INDEX, constant, may_trap
from dlhub._compiler.tir.nodes import (
    dtype_of,
    find,
    is_choice,
    operation,
    structural_key,
    variables_in,
)

_COSTLY = (tirx.Min, tirx.Max, tirx.FloorDiv, tirx.LShift, tirx.RShift, ir.Call)


def with_named_counts(body: Stmt, sizes: set[Expr]) -> Stmt:
    """`body` after a name for each count that follows from the `sizes` alone."""
    names: dict[object, tirx.Bind] = {}
    seen: dict[Expr, Expr] = {}
    positive: set[Expr] = set()  # the host may divide by these, whether or not a thread would

    def counted(node: Expr) -> Expr:
        variables = variables_in(node)
        is_count = dtype_of(node) == INDEX and variables and variables <= sizes
        if not is_count or not all(
            is_choice(x) or operation(x) == "clz" for x in find(node, ir.Call)
        ):
            return node
        if any(may_trap(each) and each.b not in positive for each in find(node, *DIVISIONS)):
            return node
        name = names.setdefault(structural_key(node), named("count", node))
        sizes.add(name.var)
        if isinstance(node, tirx.Max) and (constant(node.b) or 0) > 0:
            positive.add(name.var)
        return name.var

    def visit(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
        if node not in seen:
            seen[node] = counted(mutator.default_mutate(node))
        return seen[node]

    # TVM moves each allocation to the top, so its size must need no name.
    kept = ((ir.Var, tirx.AllocBuffer), lambda node, _: node)
    body = tvm_ffi.structural_mutate(body, [(_COSTLY, visit), kept])
    return tirx.stmt_seq(*names.values(), body)
