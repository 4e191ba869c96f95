"""Operators that compute each element from those at the same index, with broadcasting."""

from collections.abc import Callable, Sequence

from tvm import tirx

from dlhub._compiler.ops.arithmetic import absolute
from dlhub._compiler.ops.context import Context, require_broadcast, result
from dlhub._compiler.ops.loops import assign, for_each, written_by
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, widened, working_dtype
from dlhub._compiler.ops.shapes import (
    Index,
    Shape,
    Tensor,
    broadcast,
    broadcast_shape,
    compute,
    is_tensor,
)
from dlhub._compiler.tir.aliases import Buffer, Stmt
from dlhub._compiler.tir.dtypes import bits_of


def apply(
    ctx: Context,
    function: Callable[..., Scalar],
    *operands: Tensor | Scalar,
    dtype: str,
    result_dtype: str | None = None,
    shape: Shape | None = None,
) -> Tensor:
    """A function of single elements, applied to tensors and scalars that broadcast together.

    Each operand is cast to `dtype`, and reaches `function` in the working dtype of that. The result
    is rounded to `result_dtype`, which is `dtype` by default.

        apply(ctx, arithmetic.less, x, 0.5, dtype="float32", result_dtype="bool")
    """
    shape = shape or _common_shape(ctx, operands)
    return result(
        ctx, shape, result_dtype or dtype, lambda *i: function(*_at(ctx, i, operands, dtype))
    )


def where(
    ctx: Context,
    condition: Tensor,
    a: Tensor | Scalar,
    b: Tensor | Scalar,
    *,
    dtype: str,
    shape: Shape | None = None,
) -> Tensor:
    """`a` where the condition is nonzero, and `b` elsewhere."""

    def element(*i: Scalar) -> Scalar:
        return tirx.Select(cast(broadcast(condition, i), "bool"), *_at(ctx, i, (a, b), dtype))

    return result(ctx, shape or _common_shape(ctx, (condition, a, b)), dtype, element)


def astype(ctx: Context, x: Tensor, dtype: str) -> Tensor:
    """`x` with each element cast to `dtype`."""
    if dtype_of(x) == dtype:
        return x
    return ctx.store(compute(x.shape, lambda *i: ctx.cast(x(*i), dtype), "cast"))


def bitcast(ctx: Context, x: Tensor, dtype: str) -> Tensor:
    """The bits of each element, read as another number of the same width."""
    if dtype_of(x) == dtype:
        return x
    if bits_of(dtype_of(x)) != bits_of(dtype) or "bool" in (dtype_of(x), dtype):
        ctx.refuse(f"from {dtype_of(x)} to {dtype}", "View it as a number of the same width")
    return result(ctx, x.shape, dtype, lambda *i: tirx.reinterpret(dtype, x(*i)))


def integer_power(
    ctx: Context,
    base: Tensor | Scalar,
    exponent: Tensor | Scalar,
    *,
    dtype: str,
    shape: Shape | None = None,
) -> Tensor:
    """`base ** exponent`, wrapping around. A negative power, which NumPy refuses, is truncated."""
    operands, working = (base, exponent), working_dtype(dtype)
    lengths = shape or _common_shape(ctx, operands)
    zero, one, width = cast(0, working), cast(1, working), bits_of(working)

    # By squaring, from the exponent's highest bit down. As one expression it would crash TVM.
    def statements(powers: Buffer) -> list[Stmt]:
        def element(*i: Scalar) -> Stmt:
            a, n = _at(ctx, i, operands, dtype)
            is_fraction = tirx.all(n < zero, tirx.NE(absolute(a), one))

            def square(step: Scalar) -> Stmt:
                bit = (n >> cast(width - 1 - step, working)) & one
                factor = tirx.Select(tirx.EQ(bit, one), a, one)
                return assign(powers, i, powers[i] * powers[i] * factor)

            start = assign(powers, i, tirx.Select(is_fraction, zero, one))
            return tirx.stmt_seq(start, for_each([width], square))

        return [for_each(lengths, element)]

    powers = ctx.store(written_by(lengths, working, operands, statements, ctx.name))
    return astype(ctx, powers, dtype)


def _common_shape(ctx: Context, operands: Sequence[Tensor | Scalar]) -> Shape:
    shapes = [x.shape for x in operands if is_tensor(x)]
    common = broadcast_shape(shapes)
    for shape in shapes:
        require_broadcast(ctx, shape, common)
    return common


def _at(
    ctx: Context, index: Index, operands: Sequence[Tensor | Scalar], dtype: str
) -> list[Scalar]:
    return [widened(ctx.cast(broadcast(x, index), dtype)) for x in operands]
