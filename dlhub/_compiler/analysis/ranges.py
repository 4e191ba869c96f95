"""The one range analysis: the value of an integer at a place in a program, and what holds there.

`Ranges` turns each expression into a polynomial in the sizes and the loops' counts, and each frame
of a scope into facts. `Facts` then proves what follows.
"""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from tvm import ir, tirx

from dlhub._compiler.analysis.facts import Facts
from dlhub._compiler.analysis.linear import excess
from dlhub._compiler.analysis.polynomials import (
    Case,
    Choice,
    Iteration,
    Loaded,
    Minimum,
    Poly,
    Unknown,
    minimum,
    poly,
    polynomial,
    symbol,
)
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.dtypes import INDEX_TYPES, limits
from dlhub._compiler.tir.expressions import COMPARISONS, DIVISIONS, conjuncts, constant
from dlhub._compiler.tir.nodes import (
    children,
    dtype_of,
    find,
    is_buffer,
    is_choice,
    is_integer,
    is_pure,
    structural_key,
)
from dlhub._compiler.tir.scopes import Frame, Guard, Init, Let, Loop, Scope, Uncertain


class Meaning(NamedTuple):
    """What a frame adds to a scope."""

    conditions: tuple[Poly, ...] = ()  # what is inside runs just where none of them is negative
    value: Poly = poly(0)  # of the variable that it defines
    iteration: Iteration | None = None


class Ranges:
    """The integers of one function or statement.

    Args:
        sizes: What is known not to be negative.
        fixed: The variables that keep one value throughout. By default, all that no scope defines.
        unchanged: The buffers whose elements are the same whenever they are loaded.
        exact_casts: Whether a cast to int32 is taken to keep its value.
    """

    def __init__(
        self,
        sizes: Sequence[Expr],
        *,
        fixed: Container[Expr] | None = None,
        unchanged: Collection[Buffer] = (),
        exact_casts: bool = False,
    ) -> None:
        self._fixed, self._unchanged, self._exact_casts = fixed, set(unchanged), exact_casts
        self._meanings: dict[Frame, Meaning] = {}
        self._unknowns: dict[object, Unknown] = {}
        self.sizes = Facts()
        for bare in (True, False):  # a quotient of sizes needs to know their signs first
            values = (
                self.value(size, Scope()) for size in sizes if isinstance(size, ir.Var) == bare
            )
            self.sizes = self.sizes.given([value for value in values if value.atoms])

    def value(self, node: Expr, scope: Scope) -> Poly:
        return polynomial(node, lambda part: self._other(part, scope))

    def facts(self, scope: Scope, frames: Iterable[Frame]) -> Facts:
        """What some of its frames tell wherever `scope` is reached."""
        meanings = [self.meaning(frame, scope) for frame in frames]
        running = [each.iteration.extent - 1 for each in meanings if each.iteration]
        return self.sizes.given([*running, *(c for each in meanings for c in each.conditions)])

    def proves(self, condition: Expr, scope: Scope) -> bool:
        return all(map(self.facts(scope, scope.frames).imply, self.conditions(condition, scope)))

    def conditions(self, condition: Expr, scope: Scope) -> tuple[Poly, ...]:
        """Polynomials that are all not negative just where `condition` holds."""
        return tuple(own for part in conjuncts(condition) for own in self._comparison(part, scope))

    def meaning(self, frame: Frame, scope: Scope) -> Meaning:
        if frame not in self._meanings:
            self._meanings[frame] = self._meaning(frame, scope)
        return self._meanings[frame]

    def _meaning(self, frame: Frame, scope: Scope) -> Meaning:
        match frame:
            case Let():
                return Meaning(value=self.value(frame.value, scope))
            case Guard():
                return Meaning(self.conditions(frame.condition, scope))
            case Init():
                counts = [self.value(axis.var - axis.dom.min, scope) for axis in frame.axes]
                return Meaning(tuple(side for count in counts for side in (count, -count)))
            case Uncertain():
                return Meaning((poly(Unknown()),))
        return self._loop(frame, scope)

    def _loop(self, loop: Loop, scope: Scope) -> Meaning:
        extent, others = self.value(loop.extent, scope), list[Poly]()
        # `min(8, n - i)` is a loop of 8 with a guard, as a split would write it.
        if isinstance(extent.atom, Minimum) and extent.varies:
            extent, *others = sorted(extent.atom.pair, key=lambda part: len(part.atoms))
        step = 1 if loop.step is None else max(constant(loop.step) or 0, 0)
        iteration = Iteration((extent + step - 1) // step if step else extent)
        offset = poly(0) if extent == 1 else poly(iteration) * (step or 1)
        conditions = [other - offset - 1 for other in others] + ([] if step else [poly(Unknown())])
        return Meaning(tuple(conditions), self.value(loop.start, scope) + offset, iteration)

    def _comparison(self, node: Expr, scope: Scope) -> tuple[Poly, ...]:
        truth = not isinstance(node, tirx.Not)
        node = node if truth else node.a
        if isinstance(node, tirx.IntImm):
            return () if bool(node.value) == truth else (poly(-1),)
        if isinstance(node, COMPARISONS) and is_integer(node.a):
            gap = self.value(node.a, scope) - self.value(node.b, scope)
            if not isinstance(node, tirx.EQ | tirx.NE):
                return (excess(type(node), gap) if truth else -excess(type(node), gap) - 1,)
            if isinstance(node, tirx.EQ) == truth:
                return gap, -gap
            for side in (gap, -gap):
                if self.sizes.imply(side):
                    return (side - 1,)
        return (poly(self._kind(node, scope)()),)

    def _other(self, node: Expr, scope: Scope) -> Poly:
        """The value of what is neither a number, a sum nor a product."""
        if not is_integer(node):
            return self._unknown(node, scope)
        if isinstance(node, ir.Var | ir.TensorLoad):
            if frame := scope.definition(node):
                return self.meaning(frame, scope).value
            is_fixed = isinstance(node, ir.Var) and (self._fixed is None or node in self._fixed)
            # A uint64 may be too large for an int64.
            is_fixed = is_fixed and dtype_of(node) != "uint64"
            return poly(symbol(node)) if is_fixed else self._unknown(node, scope)
        if is_choice(node):
            condition, *branches = children(node)
            sides = [self.conditions(each, scope) for each in (condition, tirx.Not(condition))]
            values = [self.value(branch, scope) for branch in branches]
            return self._unknown(node, scope, cases=tuple(zip(sides, values, strict=True)))
        if isinstance(node, tirx.Cast) and is_integer(node.value):
            return self._cast(node, scope)
        if dtype_of(node) in INDEX_TYPES:  # the others are meant to wrap around
            if isinstance(node, (*DIVISIONS, tirx.Min, tirx.Max)):
                return self._binary(
                    node, self.value(node.a, scope), self.value(node.b, scope), scope
                )
            if isinstance(node, tirx.RShift) and constant(node.b) in range(63):
                return self.value(node.a, scope) // (1 << int(node.b.value))
            if isinstance(node, tirx.BitwiseAnd) and (mask := constant(node.b) or -1) >= 0:
                return self._unknown(node, scope, (0, mask))
        return self._unknown(node, scope)

    def _cast(self, node: Expr, scope: Scope) -> Poly:
        value = self.value(node.value, scope)
        (lowest, highest), (least, most) = limits(dtype_of(node)), limits(dtype_of(node.value))
        if lowest <= least and most <= highest:
            return value
        if dtype_of(node) != "int32":
            return self._unknown(node, scope)
        premises = [] if self._exact_casts else [value - lowest, highest - value]
        return self._provided(premises, value, node, scope)

    def _binary(self, node: Expr, a: Poly, b: Poly, scope: Scope) -> Poly:
        if isinstance(node, tirx.Min | tirx.Max):
            return minimum(a, b) if isinstance(node, tirx.Min) else -minimum(-a, -b)
        if not b:
            return self._unknown(node, scope)
        # A divisor of 0 is refused, unless it is data on a GPU, where the result is then 0.
        premises = [b - 1 if b.has(Unknown) else b]
        premises += [a] if isinstance(node, tirx.Div | tirx.Mod) else []
        if not (a.varies or b.varies or all(map(self.sizes.imply, premises))):
            return poly(symbol(type(node)(a.expression, b.expression)))
        quotient = self.sizes.quotient(a, b)
        value = quotient if isinstance(node, tirx.Div | tirx.FloorDiv) else a - quotient * b
        return self._provided(premises, value, node, scope)

    def _provided(self, premises: list[Poly], value: Poly, node: Expr, scope: Scope) -> Poly:
        """`value` where no premise is negative, and anything of its type elsewhere."""
        doubts = tuple(premise for premise in premises if not self.sizes.imply(premise))
        otherwise: list[Case] = [((-doubt - 1,), poly(Unknown(_limits(node)))) for doubt in doubts]
        return self._unknown(node, scope, cases=((doubts, value), *otherwise)) if doubts else value

    def _unknown(
        self,
        node: Expr,
        scope: Scope,
        ends: tuple[int, int] | None = None,
        cases: tuple[Case, ...] = (),
    ) -> Poly:
        """An atom for `node`, which is the same one wherever it is sure to have the same value."""
        kind = self._kind(node, scope)
        atom = Choice(cases=cases) if cases else kind(ends or _limits(node))
        names = [(var, scope.definition(var)) for var in find(node, ir.Var)]
        is_stable = all(
            frame or var in self._unchanged or not is_buffer(var) for var, frame in names
        )
        if is_stable and is_pure(node):
            key = structural_key(node), tuple(frame for _, frame in names)
            atom = self._unknowns.setdefault(key, atom)
        return poly(atom)

    def _kind(self, node: Expr, scope: Scope) -> type[Unknown]:
        return Loaded if any(map(is_buffer, scope.sources(node))) else Unknown


def proves(condition: Expr, extents: Mapping[Expr, Expr]) -> bool:
    """Whether `condition` holds wherever each of some variables is from 0 up to its extent."""
    return Ranges(()).proves(condition, Scope(tuple(map(Loop, extents, extents.values()))))


def _limits(node: Expr) -> tuple[int, int] | None:
    """Those of a type of up to 32 bits."""
    ends = limits(dtype_of(node)) if is_integer(node) else None
    return ends if ends and ends[1] < 2**32 else None
