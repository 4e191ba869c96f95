"""A constant array as part of a program, for which TIR has no node.

Each element is a pure call that holds the whole array as text. So the array follows its program
into derivatives, keys and libraries. Each device's pipeline makes it data in the code.
"""

import base64
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import dtype_of

Values: TypeAlias = np.ndarray[Any, Any]

_NAME = "dlhub.constant"
ir.register_op_attr(_NAME, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
ir.register_op_attr(_NAME, "TScriptPrinterName", _NAME)
_CONSTANT = ir.Op.get(_NAME)


def element_of(values: Values, indices: Sequence[Expr]) -> Expr:
    text = ir.StringImm(base64.b64encode(values.tobytes()).decode())
    return ir.Call(_CONSTANT, [text, *map(index, values.shape), *indices], ret_ty=values.dtype.name)


def with_elements_read(root: IrNode, read: Callable[[str, Values, list[Expr]], Expr]) -> IrNode:
    """`root` with `read(symbol, values, indices)` for each element. Equal arrays share a symbol."""

    def replaced(call: Expr) -> Expr:
        if not call.op.same_as(_CONSTANT):
            return call
        text, *numbers = call.args
        shape = [int(length) for length in numbers[: len(numbers) // 2]]
        values = np.frombuffer(base64.b64decode(text.value), dtype_of(call)).reshape(shape)
        digest = hashlib.sha256(f"{values.dtype}{shape}{text.value}".encode()).hexdigest()
        return read(f"dlhub_constant_{digest[:24]}", values, numbers[len(shape) :])

    return tvm_ffi.structural_map(root, (ir.Call, replaced))
