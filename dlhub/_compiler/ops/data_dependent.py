"""Operators whose sizes depend on the data. They need a context that can `read`."""

from tvm import te, tirx

from dlhub._compiler.ops.axes import Axes
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.loops import assign, for_each, written_by
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, integer_bits, is_float
from dlhub._compiler.ops.shapes import (
    Tensor,
    broadcast,
    broadcast_shape,
    compute,
    count,
    size,
    unflattened,
)
from dlhub._compiler.ops.views import reshape
from dlhub._compiler.tir.aliases import Buffer, Stmt


def item(ctx: Context, x: Tensor) -> Scalar:
    """The one element of `x` as a bool, an int64 or a float64, which a size may depend on."""
    value = x(*[0] * x.ndim)
    if is_float(dtype_of(x)):  # only integers can be read out of a tensor, so read its bits
        return tirx.reinterpret("float64", _read(ctx, integer_bits(cast(value, "float64"))))
    return cast(_read(ctx, cast(value, "int64")), "bool" if dtype_of(x) == "bool" else "int64")


def nonzero(ctx: Context, x: Tensor) -> list[Tensor]:
    """The indices of the nonzero elements in row-major order, as one vector for each axis."""
    if not x.ndim:
        return []
    total, flat = _count_nonzero(ctx, x), reshape(ctx, x, [count(x.shape)])

    def statements(found: Buffer) -> list[Stmt]:
        filled = found[total]  # an extra element counts those before it

        def visit(i: Scalar) -> Stmt:
            append = tirx.stmt_seq(assign(found, [filled], i), assign(found, [total], filled + 1))
            return tirx.IfThenElse(cast(flat(i), "bool"), append, None)

        return [assign(found, [total], size(0)), for_each(flat.shape, visit)]

    positions = ctx.store(written_by([total + 1], "int64", [flat], statements, ctx.name))
    lengths = [tirx.max(length, size(1)) for length in x.shape]

    def along(axis: int) -> Tensor:
        return ctx.store(compute([total], lambda i: unflattened(positions(i), lengths)[axis], "at"))

    return [along(axis) for axis in range(x.ndim)]


def argwhere(ctx: Context, x: Tensor) -> Tensor:
    """The index of each nonzero element, as the rows of a matrix."""
    places = nonzero(ctx, x)
    total = places[0].shape[0] if places else _count_nonzero(ctx, x)

    def element(row: Scalar, axis: Scalar) -> Scalar:
        value = size(0)
        for each, place in enumerate(places):
            value = tirx.Select(tirx.EQ(axis, size(each)), place(row), value)
        return value

    return result(ctx, [total, x.ndim], "int64", element)


def extract(ctx: Context, mask: Tensor, x: Tensor) -> Tensor:
    """The elements of `x` where `mask` is true, as a vector. The two broadcast together."""
    shape = broadcast_shape([x.shape, mask.shape, [size(1)]])
    places = nonzero(ctx, ctx.store(compute(shape, lambda *i: broadcast(mask, i), "mask")))
    return result(
        ctx, places[0].shape, dtype_of(x), lambda i: broadcast(x, [at(i) for at in places])
    )


def _count_nonzero(ctx: Context, x: Tensor) -> Scalar:
    total = Axes(x, None).reduce(te.sum, lambda *i: cast(cast(x(*i), "bool"), "int64"))
    return _read(ctx, total())


def _read(ctx: Context, value: Scalar) -> Scalar:
    return ctx.read(compute([1], lambda _: value, "item"))
