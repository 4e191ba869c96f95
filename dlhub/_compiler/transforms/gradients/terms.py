"""`Term`: one contribution to an array, which the rules of derivatives rearrange and then sum."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tvm import ir, tirx

from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.ir.stages import Stage, extents_of
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import INDEX, index, is_constant, loads_in, substituted
from dlhub._compiler.tir.scopes import Guard

Loops: TypeAlias = dict[Expr, Expr]
"""Each variable, outermost first, with the extent that it runs to from 0.

An extent that comes from an array is *ragged*, and may depend on the variables before it.
"""


@dataclass(frozen=True, eq=False)
class Term:
    """`value` goes to the element at `indices`, in each iteration in which `guards` hold."""

    loops: Loops
    indices: tuple[Expr, ...]
    value: Expr
    guards: tuple[Guard, ...] = ()

    @staticmethod
    def of(stage: Stage) -> "Term":
        """What a map stores, or what each iteration of a reduction with a combiner brings."""
        found = stage.reduction and stage.reduction.combination
        loops = extents_of((*stage.axes, *stage.reduced))
        return Term(loops, stage.indices, found[1] if found else stage.value, stage.guards)

    @property
    def conditions(self) -> list[Expr]:
        return [guard.condition for guard in self.guards]

    @property
    def ragged(self) -> Loops:
        return ragged(self.loops)

    @property
    def parts(self) -> list[Expr]:
        return [*self.ragged.values(), *self.indices, *self.conditions, self.value]

    def mapped(self, change: Callable[[Expr], Expr]) -> "Term":
        guards = tuple(Guard(change(each.condition), each.protects) for each in self.guards)
        loops = self.loops | {loop: change(extent) for loop, extent in self.ragged.items()}
        return Term(loops, tuple(map(change, self.indices)), change(self.value), guards)

    def substituted(self, values: dict[Expr, Expr], loops: Loops) -> "Term":
        return replace(self, loops=loops).mapped(lambda each: substituted(each, values))

    def without_unit_loops(self) -> "Term":
        ones = {loop: index(0) for loop, extent in self.loops.items() if is_constant(extent, 1)}
        return self.substituted(ones, {k: v for k, v in self.loops.items() if k not in ones})


def ragged(loops: Loops) -> Loops:
    return {k: v for k, v in loops.items() if loads_in(v)} if loads_in([*loops.values()]) else {}


def loops_over(shape: Iterable[Expr]) -> Loops:
    return {ir.Var(f"i{axis}", INDEX): extent for axis, extent in enumerate(shape)}


def added(terms: Iterable[Expr], dtype: str) -> Expr:
    return functools.reduce(tirx.Add, terms) if (terms := list(terms)) else tirx.const(0, dtype)


def multiplied(factors: Iterable[Expr], dtype: str) -> Expr:
    factors = [factor for factor in factors if not is_constant(factor, 1)]
    return functools.reduce(tirx.Mul, factors) if factors else tirx.const(1, dtype)


def guarded(guards: Sequence[Guard], value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value` where the guards hold, which are tried from the first. Elsewhere, by default, 0."""
    otherwise = like(value, 0) if otherwise is None else otherwise
    merged: list[Guard] = []
    for guard in guards:
        if merged and not loads_in(guard.condition):  # it is safe to test in any case
            last = merged.pop()
            guard = Guard(tirx.And(last.condition, guard.condition), last.protects | guard.protects)
        merged.append(guard)
    for guard in reversed(merged):
        choose = tirx.if_then_else if guard.protects else tirx.Select
        value = choose(guard.condition, value, otherwise)
    return value
