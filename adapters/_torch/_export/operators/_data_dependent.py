"""Operators whose numbers and sizes depend on the data, and the assertions about them."""

from typing import Any

from dlhub._compiler.ops import data_dependent
from dlhub._compiler.ops.scalars import Scalar, cast
from dlhub._compiler.ops.shapes import Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates

translates(aten._local_scalar_dense.default)(data_dependent.item)
translates(aten.nonzero.default)(data_dependent.argwhere)


@translates(aten.masked_select.default)
def masked_select(op: Operation, x: Tensor, mask: Tensor) -> Tensor:
    return data_dependent.extract(op, mask, x)


@translates(aten._assert_scalar.default)
def assert_scalar(op: Operation, condition: Scalar, message: str) -> None:
    op.builder.require(
        cast(condition, "bool"),
        f"model: its inputs must meet the program's assertion, got ones that fail it: {message}",
    )


@translates(aten._assert_async.default, aten._assert_async.msg)
def assert_async(op: Operation, condition: Tensor, message: str = "a tensor must be true") -> None:
    assert_scalar(op, data_dependent.item(op, condition), message)


@translates(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
def checked_by_the_export(op: Operation, *_arguments: Any) -> None:
    """Types can't change after the export, and it has turned each range into an assertion."""
