"""Counts that the host works out once for a call, so that no thread has to.

Before:  for sweep in range((max(m, 0) + 255) // 256): ...
After:   count = (max(m, 0) + 255) // 256;  for sweep in range(count): ...

TVM would write each name out again, and then take seconds to simplify the result. So while its
passes run, each value is held in a call that it takes to have effects.
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import opaque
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
ir.register_op_attr(_NAME := "dlhub.count", "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
ir.register_op_attr(_NAME, "TScriptPrinterName", _NAME)
_HELD = ir.Op.get(_NAME)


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


def named(name: str, value: Expr) -> tirx.Bind:
    """A name for an index, which TVM neither writes out again nor reasons about."""
    return tirx.Bind(ir.Var(name, INDEX), ir.Call(_HELD, [value], ret_ty=INDEX))


def released(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with each count's value out of its call, and still hidden from TVM's analyzer."""
    return tvm_ffi.structural_map(
        function, (ir.Call, lambda x: opaque(x.args[0]) if x.op.same_as(_HELD) else x)
    )
