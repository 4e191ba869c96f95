"""Taking TIR expressions apart and putting them together."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import working_dtype
from dlhub._compiler.tir.nodes import children, dtype_of, is_float, with_children

INDEX = "int64"
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)

Loops: TypeAlias = dict[Expr, Expr]
"""Each variable, outermost first, with the extent that it runs to from 0."""


class Guard(NamedTuple):
    """A condition under which a value counts. Elsewhere it is zero."""

    condition: Expr
    protects: bool = True  # the value may not even be computed without it


def nodes(*roots: Expr) -> Iterator[Expr]:
    """Each node once, parents first and from left to right."""
    seen, pending = set(), list(reversed(roots))
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += reversed(children(node))


def variables(*roots: Expr) -> dict[Expr, None]:
    """The scalar variables, as an ordered set."""
    return {node: None for node in nodes(*roots) if isinstance(node, ir.Var)}


def loads(*roots: Expr) -> list[Expr]:
    return [node for node in nodes(*roots) if isinstance(node, ir.TensorLoad)]


def source_of(node: Expr) -> Expr:
    """The buffer of a load, and any other node itself."""
    return node.source if isinstance(node, ir.TensorLoad) else node


def uses(roots: Iterable[Expr], among: Iterable[Expr]) -> bool:
    return not variables(*roots).keys().isdisjoint(among)


def rewritten(root: Expr, replacement: Callable[[Expr], Expr | None]) -> Expr:
    """`root` with each outermost node replaced for which there is a replacement."""

    def changed(node: Expr) -> Expr:
        found = replacement(node)
        return with_children(node, [*map(visit, children(node))]) if found is None else found

    remembered = functools.cache(changed)

    def visit(node: Expr) -> Expr:
        # As a key, an integer constant is equal to one of another type.
        return changed(node) if isinstance(node, tirx.IntImm) else remembered(node)

    return visit(root)


def substituted(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return rewritten(root, values.get) if values else root


def is_same(first: object, second: object) -> bool:
    return bool(tvm_ffi.structural_equal(first, second))


def is_constant(node: Expr, value: float) -> bool:
    return isinstance(node, tirx.IntImm | tirx.FloatImm) and bool(node.value == value)


def index(value: int) -> Expr:
    return tirx.const(value, INDEX)


def like(node: Expr, value: float) -> Expr:
    return tirx.const(value, dtype_of(node))


def cast(node: Expr, dtype: str) -> Expr:
    if isinstance(node, tirx.Cast) and dtype_of(node.value) == dtype:
        is_exact = dtype_of(node) in (working_dtype(dtype), INDEX) and is_float(node) == is_float(
            node.value
        )
        if is_exact:
            return node.value
    if dtype_of(node) == dtype:
        return node
    # `astype` would give a float constant the new type, and not round it.
    is_rounded = working_dtype(dtype) != dtype
    return tirx.Cast(dtype, node) if is_rounded else node.astype(dtype)


def total(terms: Iterable[Expr], dtype: str) -> Expr:
    return functools.reduce(tirx.Add, terms) if (terms := list(terms)) else tirx.const(0, dtype)


def product(factors: Iterable[Expr], dtype: str) -> Expr:
    factors = [factor for factor in factors if not is_constant(factor, 1)]
    return functools.reduce(tirx.Mul, factors) if factors else tirx.const(1, dtype)


def guarded(guards: Sequence[Guard], value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value` where the guards hold, which are tried from the first."""
    otherwise = like(value, 0) if otherwise is None else otherwise
    merged: list[Guard] = []
    for guard in guards:
        if merged and not loads(guard.condition):  # it is safe to test in any case
            last = merged.pop()
            guard = Guard(tirx.And(last.condition, guard.condition), last.protects | guard.protects)
        merged.append(guard)
    for condition, protects in reversed(merged):
        value = (tirx.if_then_else if protects else tirx.Select)(condition, value, otherwise)
    return value


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]
