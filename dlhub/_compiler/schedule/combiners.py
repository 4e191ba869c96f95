"""The reductions whose terms may be taken in any order, and how to combine two of their totals."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.aliases import Expr, Stmt
from dlhub._compiler.analysis.indices import same, uses
from dlhub._compiler.analysis.nodes import dtype_of, find, operation
from dlhub._compiler.schedule.stages import Fold

Combine: TypeAlias = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Combiner:
    """A fold as `total = combine(total, term)`, where a part's own total begins as `identity`."""

    combine: Combine
    term: Expr
    identity: Expr

    @staticmethod
    def of(fold: Fold) -> "Combiner | None":
        dtype, total = dtype_of(fold.total), fold.total
        for term in _operands(fold.update):
            if dtype_of(term) != dtype or uses(term, total):
                continue
            for combine, identity in _combiners(dtype):
                if any(
                    same(fold.update, combine(*pair)) for pair in ((total, term), (term, total))
                ):
                    # Where a term may be taken twice, any part may begin as the whole does.
                    first = fold.start if identity is None else tirx.const(identity, dtype)
                    return Combiner(combine, term, first)
        return None


def keeping_nan(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with a NaN as the maximum or minimum of any terms that hold one.

    TVM's own forgets a NaN at the next term, so its result would depend on the order.
    """

    stores = {store.value: store for store in find(function, tirx.BufferStore)}

    def kept(value: Expr, store: Stmt | None) -> Expr:
        if store and isinstance(value, tirx.Max | tirx.Min) and "float" in dtype_of(value):
            element = tirx.BufferLoad(store.buffer, store.indices)
            if same(value.a, element) or same(value.b, element):
                return (_larger if isinstance(value, tirx.Max) else _smaller)(value.a, value.b)
        return value

    def stored(store: Stmt) -> Stmt:
        value = kept(store.value, store)
        is_same = value.same_as(store.value)
        return store if is_same else tirx.BufferStore(store.buffer, value, store.indices)

    def named(name: Stmt) -> Stmt:  # one of several totals
        return tirx.Bind(name.var, kept(name.value, stores.get(name.var)))

    return tvm_ffi.structural_map(function, [(tirx.BufferStore, stored), (tirx.Bind, named)])


def _combiners(dtype: str) -> list[tuple[Combine, int | None]]:
    if dtype == "bool":
        return [(tirx.And, None), (tirx.Or, None), (tirx.Min, None), (tirx.Max, None)]
    if "float" in dtype:
        return [(tirx.Add, 0), (_larger, None), (_smaller, None)]
    return [
        *((tirx.Add, 0), (tirx.Mul, 1), (operator.xor, 0)),
        *((tirx.Min, None), (tirx.Max, None), (operator.and_, None), (operator.or_, None)),
    ]


def _operands(update: Expr) -> list[Expr]:
    if isinstance(update, tirx.Select):
        return [update.true_value, update.false_value]
    if isinstance(update, ir.Call):
        return list(update.args) if operation(update).startswith("bitwise") else []
    return [update.a, update.b] if hasattr(update, "b") else []


def _larger(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.Or(a > b, _is_nan(a)), a, b)


def _smaller(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.Or(a < b, _is_nan(a)), a, b)


def _is_nan(value: Expr) -> Expr:
    is_narrow = tvm_ffi.dtype(dtype_of(value)).bits < 32
    return tirx.isnan(value.astype("float32") if is_narrow else value)
