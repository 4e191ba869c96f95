"""`==`, `!=` and `in` on te values, which TVM would answer by whether they are the same object."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, te, tirx, topi
from tvm.ir._overload_prim_expr import EqualOp, NotEqualOp

from dlhub._compiler.arithmetic.building import Hook, dtype_of_operand
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import constant
from dlhub._compiler.tir.nodes import find, is_float
from dlhub._compiler.tracing.authors import SYMBOLIC, Unsupported, is_called_by_author


class Decisions:
    """Gives the author's Python the answer that holds in every call of a variant, or refuses.

    With `sizes_differ`, as for a kernel with no signature, no two of the `sizes` are equal and
    none is 1. Each answer that rests on that is in `assumed`.
    """

    def __init__(
        self, sizes: Collection[Expr], scalars: Collection[Expr], *, sizes_differ: bool
    ) -> None:
        self._sizes, self._symbols, self._sizes_differ = (
            list(sizes),
            [*sizes, *scalars],
            sizes_differ,
        )
        self.assumed: list[Expr] = []

    def hooks(self) -> list[Hook]:
        """TVM's own code goes on comparing objects."""
        hooks: list[Hook] = [
            (EqualOp, "__bool__", self._are_equal),
            (NotEqualOp, "__bool__", self._differ),
            (te.Tensor, "__eq__", functools.partial(_compared, topi.equal)),
            (te.Tensor, "__ne__", functools.partial(_compared, topi.not_equal)),
            (tvm_ffi.Array, "__eq__", _same_shapes),
            (tvm_ffi.Array, "__ne__", lambda _, shape, other: not shape == other),  # noqa: SIM201
            (tvm_ffi.Array, "__contains__", lambda _, shape, size: size in list(shape)),
            (ir.expr.ExprWithOp, "__hash__", self._hashed),
        ]
        return [(owner, name, functools.partial(_for_author, hook)) for owner, name, hook in hooks]

    def _are_equal(self, original: Callable[..., bool], test: Any) -> bool:
        return self._decided(test) if _is_of_numbers(test) else original(test)

    def _differ(self, original: Callable[..., bool], test: Any) -> bool:
        return not self._decided(test) if _is_of_numbers(test) else original(test)

    def _decided(self, test: Any) -> bool:
        a, b = tirx.convert(test.a), tirx.convert(test.b)
        if (known := constant(equal := a.equal(b))) is not None:
            return bool(known)
        if not (is_float(a) or is_float(b) or find(equal, ir.Call)):
            analyzer = tvm.sym.Analyzer()
            for size in self._sizes:
                analyzer.update(size, tvm.sym.ConstIntBound(0, tvm.sym.ConstIntBound.POS_INF))
            if (known := constant(analyzer.simplify(equal))) is not None:
                return bool(known)
        if self._sizes_differ and all(
            constant(x) == 1 or _is_one_of(self._sizes, x) for x in (a, b)
        ):
            self.assumed.append(tirx.NE(equal.a, equal.b))
            return False
        raise Unsupported("whether two values are equal is known only in a call", SYMBOLIC)

    def _hashed(self, original: Callable[..., int], value: Expr) -> int:
        """A set or a dict would say that a size is none of its numbers."""
        variables = find(value, ir.Var)
        if variables and all(_is_one_of(self._symbols, each) for each in variables):
            raise Unsupported("a size or a scalar can't be looked up in a set or a dict", SYMBOLIC)
        return original(value)


def _for_author(hook: Callable[..., Any], original: Callable[..., Any], *args: Any) -> Any:
    return hook(original, *args) if is_called_by_author() else original(*args)


def _is_one_of(variables: Collection[Expr], value: Expr) -> bool:
    return any(map(value.same_as, variables))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or bool(dtype_of_operand(value))


def _is_of_numbers(test: Any) -> bool:
    return _is_number(test.a) and _is_number(test.b)


def _compared(
    elementwise: Callable[..., Any], original: Callable[..., Any], tensor: Any, other: object
) -> Any:
    return elementwise(tensor, other) if _is_number(other) else original(tensor, other)


def _same_shapes(original: Callable[..., Any], shape: Any, other: object) -> Any:
    is_shape = isinstance(other, tvm_ffi.Array | tuple | list)
    return list(shape) == list(other) if is_shape else original(shape, other)  # type: ignore[call-overload]
