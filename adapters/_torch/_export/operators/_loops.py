"""Kernels that are loops of stores, for what no compute can say."""

from collections.abc import Callable
from typing import Any

from tvm import ir, te, tirx

from dlhub.adapters._torch._export._operation import Operation
from dlhub.adapters._torch._export._scalars import Scalar
from dlhub.adapters._torch._export._shapes import Shape, Tensor, size


def for_each(shape: Shape, body: Callable[..., Any]) -> Any:
    """The statement that runs `body(*index)` for each index, in row-major order."""
    index = [ir.Var("i", "int64") for _ in shape]
    statement = body(*index)
    for i, length in reversed(list(zip(index, shape, strict=True))):
        statement = tirx.For(i, size(0), size(length), tirx.ForKind.SERIAL, statement)
    return statement


def store(buffer: Any, index: Any, value: Scalar) -> Any:
    return tirx.BufferStore(buffer, value, list(index))


def written_by(
    op: Operation, shape: Shape, dtype: str, inputs: list[Tensor], body: Callable[[Any], list[Any]]
) -> Tensor:
    """The tensor that the statements of `body(buffer)` fill. They may read stored `inputs`."""
    inputs = list({tensor.op: tensor for tensor in inputs}.values())
    shape = [size(length) for length in shape]
    tensor = te.extern(
        [shape],
        inputs,
        lambda _, outputs: tirx.stmt_seq(*body(outputs[0])),
        name=op.name,
        in_buffers=[tirx.decl_buffer(list(x.shape), x.dtype, "x", layout=None) for x in inputs],
        out_buffers=[tirx.decl_buffer(shape, dtype, op.name, layout=None)],
    )
    return op.stored(tensor)
