"""Keeps a model's running sums from TVM's kernel for a last axis.

Its threads read each other's sums with no barrier, and a warp has had no lockstep since Volta.
"""

import tvm
from tvm import ir, relax

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.nodes import operation
from dlhub._compiler.tir.rewrites import with_operators


def without_lockstep(module: tvm.IRModule) -> tvm.IRModule:
    """With a further axis of length 1, TVM takes its scan of many launches instead."""
    return with_operators(module, _along_a_column)


def _along_a_column(_builder: relax.BlockBuilder, call: ir.Call) -> Expr:
    if operation(call) != "cumsum" or call.attrs.axis is None:
        return call
    (x,), last = call.args, call.ty.ndim - 1
    if int(call.attrs.axis) not in (last, -1):
        return call
    column = relax.op.expand_dims(x, -1)
    return relax.op.squeeze(
        relax.op.cumsum(column, last, call.attrs.dtype, call.attrs.exclusive), -1
    )
