"""A function that only allocates arrays and calls the module's other functions, as a model's does.

It joins them late, since none of the passes that come before concern it.
"""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import is_float_sum, sealed
from dlhub._compiler.tir.aliases import Expr, Stmt, TvmTarget
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import operation
from dlhub._compiler.tir.rewrites import through

IS_CALLER = "dlhub.is_caller"  # an attribute
FITS_CALLS = "dlhub.fits_calls"  # another: only the caller calls it, with what it declares
NAME = "the model"  # in the module and in messages. No other function's name has a space


def array(data: Expr, shape: Sequence[Expr], dtype: str) -> Expr:
    """An argument for a packed function. Its dtype is text, which no pass takes for a number's."""
    parts = [data, tirx.tvm_stack_make_shape(*shape), 0, len(shape), ir.StringImm(dtype), index(0)]
    return tirx.call_intrin("handle", "tirx.tvm_stack_make_array", *parts)


def with_caller(
    module: tvm.IRModule, caller: tirx.PrimFunc | None, target: TvmTarget
) -> tvm.IRModule:
    """Adds it to functions that have their packed interface, and are still sealed."""
    if caller is not None:
        passes = [tirx.transform.BindTarget(target), tirx.transform.MakePackedAPI()]
        packed = through(sealed(caller, is_float_sum), passes)
        module[NAME] = packed.with_attr(IS_CALLER, True)
    return module


def without_proved_checks(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Drops those of a packed interface, which are most of a small kernel's code, if they hold."""
    if not function.attrs.get(FITS_CALLS):
        return function

    def outside_the_body(statement: tirx.AttrStmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        is_body = statement.attr_key == "compute_scope"
        return statement if is_body else mutator.default_mutate(statement)

    callbacks = [
        (tirx.AttrStmt, outside_the_body),
        (tirx.AssertStmt, lambda _check, _: tirx.Evaluate(0)),
        (ir.Expr, lambda value, _: value),
    ]
    return function.with_body(tvm_ffi.structural_mutate(function.body, callbacks))


def with_typed_arrays(module: tvm.IRModule) -> tvm.IRModule:
    """Gives each `array` its dtype as TVM wants it, once narrow floats are no longer rewritten."""

    def typed(call: ir.Call) -> Expr:
        if operation(call) != "tvm_stack_make_array":
            return call
        *first, dtype, offset = call.args
        return ir.Call(call.op, [*first, tirx.const(0, dtype.value), offset], ret_ty=call.ty)

    if NAME in module:
        module[NAME] = tvm_ffi.structural_map(module[NAME], (ir.Call, typed))
    return module
