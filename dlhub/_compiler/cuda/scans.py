"""Keeps a model's running sums from TVM's kernel for a last axis.

Its threads read each other's sums with no barrier, and a warp has had no lockstep since Volta.
"""

import tvm
from tvm import ir, relax

from dlhub._compiler.analysis.aliases import Expr
from dlhub._compiler.analysis.nodes import operation


def without_lockstep(module: tvm.IRModule) -> tvm.IRModule:
    """With a further axis of length 1, TVM takes its scan of many launches instead."""
    mutator, module = _Scans(module), module.clone()
    for variable, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[variable] = mutator.visit_expr(function)
    return module


@relax.expr_functor.mutator
class _Scans(relax.PyExprMutator):
    def visit_call_(self, call: ir.Call) -> Expr:
        call = self.visit_expr_post_order(call)
        if operation(call) != "cumsum" or call.attrs.axis is None:
            return call
        (x,), last = call.args, call.ty.ndim - 1
        if int(call.attrs.axis) not in (last, -1):
            return call
        column = relax.op.expand_dims(x, -1)
        return relax.op.squeeze(
            relax.op.cumsum(column, last, call.attrs.dtype, call.attrs.exclusive), -1
        )
