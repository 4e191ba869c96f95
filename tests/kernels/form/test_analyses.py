"""What the analyses prove of random indices, against trying every value in Python."""

import itertools
import operator
import random

import pytest
from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import separating_loops
from dlhub._compiler.analysis.linear import extremes, slope
from dlhub._compiler.analysis.polynomials import polynomial
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.scopes import Guard, Loop, Scope

VARIABLES = i, j, m, n = [ir.Var(name, "int64") for name in "ijmn"]
SIZES = list(itertools.product(range(6), repeat=2))
IN_PYTHON = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Div: lambda a, b: int(a / b),
    tirx.Min: min,
    tirx.Max: max,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GE: operator.ge,
    tirx.GT: operator.gt,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.And: operator.and_,
    tirx.Or: operator.or_,
}
ARITHMETIC, TESTS = list(IN_PYTHON)[:8], list(IN_PYTHON)[8:14]


def evaluate(node, values):
    if isinstance(node, tirx.IntImm):
        return node.value
    if isinstance(node, ir.Var):
        return values[node.name]
    if isinstance(node, tirx.Select):
        return evaluate(
            node.true_value if evaluate(node.condition, values) else node.false_value, values
        )
    return IN_PYTHON[type(node)](evaluate(node.a, values), evaluate(node.b, values))


def expression(chance, leaves, depth):
    if not depth or chance.random() < 0.15:
        return chance.choice([*leaves, index(chance.choice([-2, 1, 2, 3]))])
    a, b = (expression(chance, leaves, depth - 1) for _ in range(2))
    if chance.random() < 0.1:
        return tirx.Select(condition(chance, leaves), a, b)
    return chance.choice(ARITHMETIC + ARITHMETIC[:3])(a, b)


def condition(chance, leaves):
    return chance.choice(TESTS)(*(expression(chance, leaves, 1) for _ in range(2)))


def loops(chance):
    return Loop(i, expression(chance, [m, n], 1)), Loop(j, expression(chance, [i, m, n], 1))


def points(outer, inner, sizes):
    values = dict(zip("mn", sizes, strict=True))
    for first in range(evaluate(outer.extent, values)):
        for second in range(evaluate(inner.extent, values | {"i": first})):
            yield values | {"i": first, "j": second}


@pytest.mark.parametrize("seed", range(4))
def test_a_sufficient_condition_is_sufficient(seed):
    chance, met = random.Random(seed), 0
    for _ in range(100):
        nest, guard = loops(chance), Guard(condition(chance, VARIABLES))
        claim, scope, ranges = (
            expression(chance, VARIABLES, 3),
            Scope((*nest, guard)),
            Ranges([m, n]),
        )
        found = ranges.facts(scope, scope.frames).sufficient(ranges.value(claim, scope))
        for sizes in SIZES:
            try:  # a call that divides by 0 is refused
                holds = evaluate(found, dict(zip("mn", sizes, strict=True)))
                reached = [p for p in points(*nest, sizes) if evaluate(guard.condition, p)]
                values = [evaluate(claim, point) for point in reached]
            except ZeroDivisionError:
                continue
            assert not holds or min(values, default=0) >= 0, (claim, nest, guard, sizes, found)
            met += bool(holds and values)
    assert met > 200


@pytest.mark.parametrize("seed", range(2))
def test_a_separating_loop_separates(seed):
    chance, met = random.Random(seed), 0
    for _ in range(200):
        nest = loops(chance)
        indices = [expression(chance, [i, j, i, j, m], 2) for _ in range(chance.randint(1, 2))]
        found = separating_loops([(indices, Scope(nest))], Ranges([m, n]))
        met += bool(found)
        for variable, sizes in itertools.product(found, SIZES):
            try:
                reached = [
                    (tuple(evaluate(each, point) for each in indices), point[variable.name])
                    for point in points(*nest, sizes)
                ]
            except ZeroDivisionError:
                continue
            assert len(dict(reached)) == len(set(reached)), (indices, nest, variable, sizes)
    assert met > 30


@pytest.mark.parametrize(
    ("indices", "extents", "separating"),
    [
        ([i * m + j], [n, m], "ij"),
        ([j * n + i], [n, m], "ij"),
        ([(i * 8 + j) // m, (i * 8 + j) % m], [n, index(8)], "ij"),
        ([n - 1 - i, j // 2], [n, m], "i"),
        ([i + j], [n, m], ""),
        ([i * 4 + j], [n, index(5)], ""),
    ],
)
def test_split_fused_and_reversed_loops_are_seen_through(indices, extents, separating):
    scope = Scope(tuple(map(Loop, (i, j), extents)))
    found = separating_loops([(indices, scope)], Ranges([m, n]))
    assert sorted(variable.name for variable in found) == list(separating)


@pytest.mark.parametrize(
    "claim", [i * m // n < m, j % 3 < 3, i * m + j < n * m, tirx.max(i - 1, index(0)) < n]
)
def test_common_indices_need_no_condition(claim):
    assert Ranges([m, n]).proves(claim, Scope((Loop(i, n), Loop(j, m))))


def test_a_linear_form_has_slopes_and_extremes():
    position = (n - 1 - i) * m + 2 * j
    assert slope(position, i) == -polynomial(m)
    assert slope(position, j) == 2
    assert slope(position // 2, j) is slope(i * i, i) is None
    low, high = extremes(polynomial(position), {i: n, j: index(3)})
    assert (low, high) == (0, polynomial((n - 1) * m + 4))
