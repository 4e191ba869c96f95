"""TVM stores bfloat16 as uint16, but fails to when one value fills a vector."""

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import tirx

from dlhub._compiler.analysis.aliases import Expr
from dlhub._compiler.analysis.nodes import dtype_of


def with_bits_broadcast(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return tvm_ffi.structural_map(function, (tirx.Broadcast, _of_bits))


def _of_bits(vector: Expr) -> Expr:
    value = vector.value
    if dtype_of(value) != "bfloat16":
        return vector
    if isinstance(value, tirx.FloatImm):
        bits = tirx.const(int(np.array(value.value, ml_dtypes.bfloat16).view(np.uint16)), "uint16")
    else:
        bits = tirx.reinterpret("uint16", value)
    return tirx.reinterpret(dtype_of(vector), tirx.Broadcast(bits, vector.lanes))
