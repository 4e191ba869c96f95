"""The mark on a condition on data that must hold, which the checks turn into a refusal."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import register
from dlhub._compiler.tir.aliases import Expr, IrNode

_REQUIRED = register("dlhub.required")


def required(condition: Expr, message: str) -> Expr:
    """`condition`, with each call refused in which it is false. `message` ends with the remedy."""
    return ir.Call(_REQUIRED, [ir.StringImm(message), condition], ret_ty="bool")


def is_required(node: IrNode) -> bool:
    return isinstance(node, ir.Call) and bool(node.op.same_as(_REQUIRED))


def unmarked(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` without the marks, once it has its checks."""
    return tvm_ffi.structural_map(function, (ir.Call, lambda x: x.args[1] if is_required(x) else x))
