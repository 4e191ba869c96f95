"""Relax's running sums and products as plain recurrences, which a GPU has a rule for.

In TVM's own kernel for a last axis, threads read each other's sums with no barrier.
"""

import math
import operator

import tvm
from tvm import ir, relax, tirx

from dlhub._compiler.models.fusing import ALONE
from dlhub._compiler.ops.loops import recurrence
from dlhub._compiler.ops.scalars import Scalar, cast
from dlhub._compiler.ops.shapes import Tensor, replaced
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.nodes import operation
from dlhub._compiler.tir.rewrites import with_operators

_SCANS = {"cumsum": (operator.add, 0), "cumprod": (operator.mul, 1)}


def with_recurrences(module: tvm.IRModule) -> tvm.IRModule:
    return with_operators(module, _as_recurrence)


def _as_recurrence(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
    if operation(call) not in _SCANS or not isinstance(call.args[0].ty.shape, relax.ShapeExpr):
        return call
    (source,), dtype, (combine, identity) = call.args, str(call.ty.dtype), _SCANS[operation(call)]
    if call.attrs.axis is None:
        source = builder.emit(relax.op.reshape(source, [math.prod(source.ty.shape.values)]))
    axis, lag = int(call.attrs.axis or 0) % source.ty.ndim, int(bool(call.attrs.exclusive))

    def scan(x: Tensor) -> Tensor:
        def first(*i: Scalar) -> Scalar:
            return tirx.const(identity, dtype) if lag else cast(x(*i), dtype)

        def step(total: Scalar, *i: Scalar) -> Scalar:
            return combine(total, cast(x(*replaced(i, axis, i[axis] - lag)), dtype))

        return recurrence(x, axis, first, step, operation(call))

    return builder.call_te(scan, source, primfunc_attrs=ALONE)
