"""CUDA has few math functions for float16 and bfloat16, so all are computed in float32."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.aliases import Expr
from dlhub._compiler.analysis.nodes import dtype_of, operation

_FUNCTIONS = {
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "erf", "exp", "exp10", "exp2", "log", "log10", "log1p", "log2", "pow"),
    *("copysign", "fmod", "hypot", "ldexp", "nearbyint", "rsqrt", "sigmoid", "sqrt"),
}


def with_float32_math(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def widened(call: Expr) -> Expr:
        if operation(call) not in _FUNCTIONS or dtype_of(call) not in ("float16", "bfloat16"):
            return call
        arguments = [argument.astype("float32") for argument in call.args]
        return ir.Call(call.op, arguments, ret_ty=ir.PrimType("float32")).astype(dtype_of(call))

    return tvm_ffi.structural_map(function, (ir.Call, widened))
