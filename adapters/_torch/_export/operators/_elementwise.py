"""What elementwise operators share: broadcasting, and torch's promotion of their operands."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tvm import te

from dlhub.adapters._torch._export._operation import Operation, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of, is_float, widened
from dlhub.adapters._torch._export._shapes import Tensor, broadcast


def elementwise(
    op: Operation, function: Callable[..., Scalar], *operands: Any, dtype: str | None = None
) -> Tensor:
    """`function` of tensors and scalars, each promoted to `dtype`: by default, the result's."""
    common = dtype or op.dtype
    return op.compute(
        lambda *i: function(*(widened(cast(broadcast(x, i), common)) for x in operands))
    )


def common_dtype(a: Any, b: Any) -> str:
    """What torch promotes two tensors or scalars to."""

    def example(operand: Any) -> Any:
        if isinstance(operand, te.Tensor):
            dtype = getattr(torch, dtype_of(operand))
            return torch.empty((1,) * min(operand.ndim, 1), dtype=dtype)
        if isinstance(operand, bool | int | float):
            return operand
        return 1.0 if is_float(dtype_of(operand)) else dtype_of(operand) == "bool" or 1

    return str(torch.result_type(example(a), example(b))).removeprefix("torch.")


def overloads(packet: Any) -> list[Any]:
    """Those of an operator that differ only in which operands are scalars."""
    names = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    return [getattr(packet, name) for name in names if name in packet.overloads()]


def translate_each(
    functions: Mapping[Any, Callable[..., Scalar]], dtype: Callable[..., str] | None = None
) -> None:
    """Give each operator a rule that applies its function. `dtype` promotes the operands."""

    def rule(op: Operation, *operands: Any) -> Tensor:
        function = functions[op.node.target.overloadpacket]
        return elementwise(op, function, *operands, dtype=dtype(*operands) if dtype else None)

    for packet in functions:
        translates(*overloads(packet))(rule)
