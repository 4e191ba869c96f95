"""From a scatter to a gather: which turns of a term's loops fall on a given element."""

from collections.abc import Iterator
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.nodes import children, operation
from dlhub._compiler.transforms.gradients.dataflow import Term, without_unit_loops
from dlhub._compiler.transforms.gradients.expressions import (
    INDEX,
    Guard,
    Loops,
    conjuncts,
    index,
    is_constant,
    is_same,
    loads,
    nodes,
    rewritten,
    substituted,
    uses,
    variables,
)
from dlhub._compiler.transforms.gradients.linear import (
    Coefficient,
    Linear,
    analyzer,
    common_number,
    linear,
    simplified,
)

_MAX_CASES = 27  # a window that is clamped along three axes


def gathered(term: Term, axes: Loops) -> list[Term] | None:
    """Terms whose sum is the element at `axes`. Their loops are what is left to sum over.

    None if the indices can't be inverted, as when they are data.
    """
    if loads(*term.indices):
        return None
    found: list[Term] = []
    for case in _cases(without_unit_loops(term)):
        if len(found) == _MAX_CASES or (solved := _Solver(case, axes).solve()) is None:
            return None
        found.append(solved)
    return found


def _cases(term: Term) -> Iterator[Term]:
    """One term for each way through the clamps and conditionals of the indices."""
    for node in reversed([*nodes(*term.indices)]):  # innermost first, so each guard is linear
        if (branches := _branches(node, term.loops)) and uses([node], term.loops):
            for condition, value in branches:
                indices = tuple(_replaced(each, node, value) for each in term.indices)
                guards = tuple(Guard(_replaced(c, node, value), p) for c, p in term.guards)
                guards = (Guard(condition), *guards)
                yield from _cases(replace(term, indices=indices, guards=guards))
            return
    yield term


def _branches(node: Expr, loops: Loops) -> list[tuple[Expr, Expr]]:
    if isinstance(node, tirx.Min | tirx.Max):
        # A tie goes to the operand that varies, so the inner case covers every element.
        a, b = (node.a, node.b) if uses([node.a], loops) else (node.b, node.a)
        if isinstance(node, tirx.Min):
            return [(tirx.LE(a, b), a), (tirx.GT(a, b), b)]
        return [(tirx.GE(a, b), a), (tirx.LT(a, b), b)]
    if isinstance(node, tirx.Select) or operation(node) == "if_then_else":
        condition, first, second = children(node)
        return [(condition, first), (tirx.Not(condition), second)]
    return []


def _replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewritten(root, lambda node: new if is_same(node, old) else None)


class _Solver:
    """Solves one equation for each axis, and each removes at least one loop."""

    def __init__(self, term: Term, axes: Loops) -> None:
        self._term, self._axes = term, axes
        self._loops = dict(term.loops)
        self._values: dict[Expr, Expr] = {}
        self._conditions: list[Expr] = []
        # Each is a dividend, its divisor, and the loops that stand for quotient and remainder.
        self._divisions: list[tuple[Expr, Expr, Expr, Expr]] = []

    def solve(self) -> Term | None:
        indices = [rewritten(each, self._divided) for each in self._term.indices]
        equations = [*zip(indices, self._axes, self._axes.values(), strict=True)]
        equations += [(t, q * m + p, t) for t, m, q, p in reversed(self._divisions)]
        if not all(self._solve(*equation) for equation in equations):
            return None
        guards = (*map(Guard, self._conditions), *self._term.guards)
        term = replace(self._term, indices=(), guards=guards)
        return _tidied(_tightened(term.substituted(self._values, self._loops)), self._axes)

    def _divided(self, node: Expr) -> Expr | None:
        """A quotient or remainder as a loop of its own."""
        if not isinstance(node, tirx.FloorDiv | tirx.FloorMod) or uses([node.b], self._loops):
            return None
        dividend, divisor = rewritten(node.a, self._divided), node.b
        form = linear(dividend, self._loops)
        if form is None or not form.terms or not self._is_size(divisor):
            return None
        if not all(map(self._is_size, (f for c in form.terms.values() for f in c.factors))):
            return None
        for known in self._divisions:
            if is_same(known[:2], (dividend, divisor)):
                break
        else:
            low, high = (
                simplified(each // _positive(divisor)) for each in form.bounds(self._loops)
            )
            quotient = low + self._new_loop("q", high - low + 1)
            known = (dividend, divisor, quotient, self._new_loop("p", divisor))
            self._divisions.append(known)
        return known[2] if isinstance(node, tirx.FloorDiv) else known[3]

    def _is_size(self, node: Expr) -> bool:
        """Whether it is known not to be negative."""
        extents = [*self._axes.values(), *self._term.loops.values()]
        extents += [size for load in loads(self._term.value) for size in load.source.ty.shape]
        coefficient = Coefficient.of(node)
        return coefficient.number > 0 and all(
            any(is_same(factor, extent) for extent in extents) for factor in coefficient.factors
        )

    def _new_loop(self, name: str, extent: Expr) -> Expr:
        if is_constant(extent := simplified(extent), 1):
            return index(0)
        self._loops[loop := ir.Var(name, INDEX)] = extent
        return loop

    def _fix(self, loop: Expr, value: Expr) -> None:
        extent = self._loops.pop(loop)
        self._conditions += [tirx.GE(value, index(0)), tirx.LT(value, extent)]
        self._values = {k: substituted(v, {loop: value}) for k, v in self._values.items()}
        self._values[loop] = value

    def _solve(self, left: Expr, target: Expr, size: Expr) -> bool:
        left, target = substituted(left, self._values), substituted(target, self._values)
        unknown = {k: v for k, v in self._loops.items() if k not in variables(target)}
        if (form := linear(left, unknown)) is None:
            return False
        for loop in [loop for loop, c in form.terms.items() if c.number < 0]:
            extent = self._loops[loop]
            self._fix(loop, extent - 1 - self._new_loop(loop.name, extent))
            return self._solve(left, target, size)
        terms, target = dict(form.terms), target - form.rest
        while terms:
            chief = max(terms, key=lambda loop: self._weight(loop, size))
            if (step := common_number(terms.values())) > 1:
                self._conditions.append(tirx.EQ(target % step, index(0)))
                terms, target = _quotients(terms, Coefficient(step)) or {}, target // step
            elif digit := self._lowest_digit(terms, chief):
                # o*s + r = t leaves only each s-th r: r = t % s + s*q, and o + q = t // s.
                loop, radix, terms = digit
                base, extent = _positive(radix.expression), self._loops[loop]
                turns = index(1) if radix.factors else (extent + base - 1) // base
                carry = self._new_loop("q", turns)
                self._fix(loop, target % base + base * carry)
                terms |= {carry: Coefficient(1)} if isinstance(carry, ir.Var) else {}
                target //= base
            elif (coefficient := terms.pop(chief)).factors:
                return False
            else:
                target -= sum((loop * c.expression for loop, c in terms.items()), index(0))
                self._conditions.append(tirx.EQ(target % coefficient.number, index(0)))
                self._fix(chief, target // coefficient.number)
                return True
        self._conditions.append(tirx.EQ(target, index(0)))
        return True

    def _weight(self, loop: Expr, size: Expr) -> tuple[bool, float]:
        """The longest loop is solved for, so that the short ones are left to sum over."""
        extent = self._loops[loop]
        length = extent.value if isinstance(extent, tirx.IntImm) else float("inf")
        return uses([extent], variables(size)), length

    def _lowest_digit(
        self, terms: dict[Expr, Coefficient], chief: Expr
    ) -> tuple[Expr, Coefficient, dict[Expr, Coefficient]] | None:
        """A loop of step 1, a factor of all the other steps, and those steps divided by it."""
        for loop in (loop for loop, coefficient in terms.items() if coefficient.is_one):
            others = {k: v for k, v in terms.items() if not k.same_as(loop)}
            radixes = [Coefficient.of(self._loops[loop])]
            if not loop.same_as(chief):
                radixes.append(Coefficient(common_number(others.values())))
            for radix in radixes:
                if radix.number > 0 and not radix.is_one and (rest := _quotients(others, radix)):
                    return loop, radix, rest
        return None


def _quotients(
    terms: dict[Expr, Coefficient], divisor: Coefficient
) -> dict[Expr, Coefficient] | None:
    found = {loop: whole for loop, each in terms.items() if (whole := each.divided(divisor))}
    return found if len(found) == len(terms) else None


def _positive(size: Expr) -> Expr:
    """A divisor. Where it would be 0 there is nothing to sum."""
    return size if isinstance(size, tirx.IntImm) else tirx.Max(size, index(1))


def _tightened(term: Term) -> Term:
    """Shortens each loop that a guard keeps near one of its ends, as at a clamped border."""
    for condition in (part for whole in term.conditions for part in conjuncts(whole)):
        form = None if loads(condition) else _as_nonnegative(condition, term.loops)
        for loop, coefficient in form.terms.items() if form else ():
            assert form is not None
            if abs(coefficient.number) != 1 or any(c.factors for c in form.terms.values()):
                continue
            # The form is greatest at one end of the loop, and falls by 1 with each turn from there.
            extent, width = term.loops[loop], simplified(form.bounds(term.loops)[1] + 1)
            if not _is_shorter(width, extent):
                continue
            near = ir.Var(loop.name, INDEX)
            loops = {near if k.same_as(loop) else k: v for k, v in term.loops.items()}
            loops[near] = simplified(tirx.Max(width, index(1)))
            value = near if coefficient.number < 0 else extent - 1 - near
            term = term.substituted({loop: value}, loops)
            return _tightened(replace(term, guards=(Guard(near < extent), *term.guards)))
    return term


def _is_shorter(width: Expr, extent: Expr) -> bool:
    if isinstance(width, tirx.IntImm):
        return not isinstance(extent, tirx.IntImm) or bool(max(width.value, 1) < extent.value)
    return False


def _as_nonnegative(condition: Expr, loops: Loops) -> Linear | None:
    """A form that is at least 0 exactly where the condition holds."""
    is_negated = isinstance(condition, tirx.Not)
    test = condition.a if is_negated else condition
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or test.a.ty != index(0).ty:
        return None
    excess = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
    excess -= int(isinstance(test, tirx.LT | tirx.GT))
    return linear(-excess - 1 if is_negated else excess, loops)


def _tidied(term: Term, axes: Loops) -> Term:
    """With plain indices, and without the guards that always hold."""
    term = without_unit_loops(term)
    known = analyzer(axes | term.loops)

    def plain(node: Expr) -> Expr | None:
        if isinstance(node, ir.TensorLoad) and not loads(*node.indices):
            return tirx.BufferLoad(node.source, [known.simplify(each) for each in node.indices])
        return None

    guards: list[Guard] = []
    for guard in term.guards:
        if any("float" in str(node.ty) for node in nodes(guard.condition)) or loads(
            guard.condition
        ):
            guards.append(guard._replace(condition=rewritten(guard.condition, plain)))
            continue
        for part in map(known.simplify, conjuncts(guard.condition)):
            if not known.can_prove(part) and not any(is_same(part, g.condition) for g in guards):
                guards.append(guard._replace(condition=part))
    return replace(term, value=rewritten(term.value, plain), guards=tuple(guards))
