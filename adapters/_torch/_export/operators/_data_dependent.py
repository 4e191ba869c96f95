"""Operators whose numbers and sizes depend on the data, and the assertions about them."""

from typing import Any

from tvm import te, tirx

from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of, integer_bits, is_float
from dlhub.adapters._torch._export._shapes import Tensor, count, size, unflattened
from dlhub.adapters._torch._export.operators._loops import for_each, store, written_by
from dlhub.adapters._torch._export.operators._reductions import Axes


@translates(aten._local_scalar_dense.default)
def item(op: Operation, x: Tensor) -> Scalar:
    value = x(*[0] * x.ndim)
    if is_float(dtype_of(x)):  # only integers can be read out of a tensor, so read its bits
        return tirx.reinterpret("float64", _read(op, integer_bits(cast(value, "float64"))))
    return cast(_read(op, cast(value, "int64")), "bool" if dtype_of(x) == "bool" else "int64")


def _read(op: Operation, value: Scalar) -> Scalar:
    return op.builder.read(compute([1], lambda _: value, "item"))


@translates(aten.nonzero.default)
def nonzero(op: Operation, x: Tensor) -> Tensor:
    places = true_places(op, x)
    total = places[0].shape[0] if places else _count_true(op, x)

    def element(row: Scalar, axis: Scalar) -> Scalar:
        value = size(0)
        for each, place in enumerate(places):
            value = tirx.Select(tirx.EQ(axis, size(each)), place(row), value)
        return value

    return compute([total, x.ndim], element, op.name)


def _count_true(op: Operation, mask: Tensor) -> Scalar:
    total = Axes(mask, None).reduce(te.sum, lambda *i: cast(cast(mask(*i), "bool"), "int64"))
    return _read(op, total())


def true_places(op: Operation, mask: Tensor) -> list[Tensor]:
    """For each axis, where along it the mask's true elements lie."""
    if not mask.ndim:
        return []
    total, flat = _count_true(op, mask), op.reshape(mask, [count(mask.shape)])

    def statements(found: Any) -> list[Any]:
        filled = found[total]  # an extra element counts those before it

        def visit(i: Scalar) -> Any:
            append = tirx.stmt_seq(store(found, [filled], i), store(found, [total], filled + 1))
            return tirx.IfThenElse(cast(flat(i), "bool"), append, None)

        return [store(found, [total], size(0)), for_each(flat.shape, visit)]

    positions = written_by(op, [total + 1], "int64", [flat], statements)
    lengths = [tirx.max(length, size(1)) for length in mask.shape]

    def along(axis: int) -> Tensor:
        return op.stored(compute([total], lambda i: unflattened(positions(i), lengths)[axis], "at"))

    return [along(axis) for axis in range(mask.ndim)]


@translates(aten._assert_scalar.default)
def assert_scalar(op: Operation, condition: Scalar, message: str) -> None:
    op.builder.require(
        cast(condition, "bool"),
        f"model: its inputs must meet the program's assertion, got ones that fail it: {message}",
    )


@translates(aten._assert_async.default, aten._assert_async.msg)
def assert_async(op: Operation, condition: Tensor, message: str = "a tensor must be true") -> None:
    assert_scalar(op, item(op, condition), message)


@translates(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
def checked_by_the_export(op: Operation, *_arguments: Any) -> None:
    """Types can't change after the export, and it has turned each range into an assertion."""
