"""Names for indices that TVM leaves as they are.

It would write each name's value out again at every use, and then take seconds to simplify the
result. So while its passes run, the value is held in a call that it takes to have effects.
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import opaque
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import INDEX

ir.register_op_attr(_NAME := "dlhub.name", "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
ir.register_op_attr(_NAME, "TScriptPrinterName", _NAME)
_HELD = ir.Op.get(_NAME)


def named(name: str, value: Expr) -> tirx.Bind:
    """A name for an index, which TVM neither writes out again nor reasons about."""
    return tirx.Bind(ir.Var(name, INDEX), ir.Call(_HELD, [value], ret_ty=INDEX))


def released(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with each name's value out of its call, and still hidden from TVM's analyzer."""
    return tvm_ffi.structural_map(
        function, (ir.Call, lambda x: opaque(x.args[0]) if x.op.same_as(_HELD) else x)
    )
