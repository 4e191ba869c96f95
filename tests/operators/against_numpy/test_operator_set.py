"""Each operator of `dlhub._compiler.ops` against NumPy. The cases of a module share one build."""

import ast
import functools
import inspect
import pkgutil

import numpy as np
import pytest

import dlhub
from dlhub._compiler import ops
from dlhub._compiler.ops import (
    arithmetic,
    data_dependent,
    elementwise,
    joins,
    normalization,
    products,
    reductions,
    scans,
    sorts,
    views,
)
from operators.against_numpy import references
from operators.against_numpy.programs import generic, in_a_kernel, in_a_model, listed
from operators.against_numpy.table import CUBE, EMPTY, ROW, TABLE, X

# What operators are written with. Every other module is a family of operators.
TOOLS = {"axes", "context", "indexing", "loops", "primitives", "scalars", "shapes", "sizes"}
# A model has operators of its own for the primitives that these use, and only it can read a size.
IN_MODELS = (views, scans, sorts, products, normalization, data_dependent)
BUILDS = [(in_a_kernel, family) for family in TABLE if family is not data_dependent]
BUILDS += [(in_a_model, family) for family in IN_MODELS]
TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-12}


def short_name(module):
    return module.__name__.rpartition(".")[2]


def operators_of(module):
    """By name, the public functions that a module defines, with `def` or by assignment."""
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        names += [node.name] if isinstance(node, ast.FunctionDef) else []
        for target in node.targets if isinstance(node, ast.Assign) else ():
            names += [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]
    return {name: getattr(module, name) for name in names if not name.startswith("_")}


def parameters():
    for build, family in BUILDS:
        names = {operator: name for name, operator in operators_of(family).items()}
        for position, case in enumerate(TABLE[family]):
            label = f"{build.__name__}-{short_name(family)}.{names[case.operator]}-{position}"
            yield pytest.param(build, family, position, id=label)


@functools.cache
def results_of(build, family):
    return build(TABLE[family])


@pytest.mark.parametrize(("build", "family", "position"), list(parameters()))
def test_the_result_is_numpys(build, family, position):
    case = TABLE[family][position]
    with np.errstate(all="ignore"):
        expected = [np.asarray(each) for each in listed(case.reference(*case.arrays))]
    for result, wanted in zip(results_of(build, family)[position], expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if tolerance := TOLERANCES.get(str(wanted.dtype)):
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(result, wanted)


def test_one_scheduled_kernel_serves_every_size():
    def program(ctx, x, y):
        scores = products.matmul(ctx, x, views.transpose(ctx, y), dtype="float32")
        tail = views.slice_(ctx, normalization.softmax(ctx, scores, -1), 0, 1, None, 2)
        joined = joins.concatenate(ctx, [tail, scores], 0, dtype="float32")
        totals = scans.cumsum(ctx, joins.pad(ctx, joined, [(1, 2)], "reflect"), 1, dtype="float32")
        return [*reductions.max_and_argmax(ctx, totals, 0), sorts.top_k(ctx, scores, 2, 1)[0]]

    def reference(x, y):
        scores = x @ y.T
        joined = np.concatenate([references.softmax(scores)[1::2], scores])
        totals = np.pad(joined, [(0, 0), (1, 2)], "reflect").cumsum(1)
        return totals.max(0), totals.argmax(0), np.sort(scores)[:, :-3:-1]

    def arrays(rows, columns, depth):
        generator = np.random.default_rng(rows)
        return [generator.standard_normal((n, depth), "float32") for n in (rows, columns)]

    kernel = generic(program, *arrays(2, 3, 4))
    for sizes in [(2, 3, 4), (7, 33, 5), (40, 9, 17)]:
        for result, wanted in zip(kernel(*arrays(*sizes)), reference(*arrays(*sizes)), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, strict=True)
    with pytest.raises(dlhub.ArgumentError, match="an axis longer than its padding"):
        kernel(*arrays(5, 2, 4))


def test_every_operator_is_in_the_table():
    modules = {module.name for module in pkgutil.iter_modules(ops.__path__)}
    assert modules - TOOLS == set(map(short_name, TABLE))
    for family, cases in TABLE.items():
        tested = {case.operator for case in cases}
        assert [name for name, each in operators_of(family).items() if each not in tested] == []


@pytest.mark.parametrize(
    ("call", "arrays", "message"),
    [
        (
            lambda c, *xs: elementwise.apply(c, arithmetic.add, *xs, dtype="float32"),
            [CUBE, ROW],
            "operands of one shape",
        ),
        (lambda c, x: views.reshape(c, x, [3, 7]), [X], "a shape that holds every element"),
        (lambda c, x: views.select(c, x, 0, -5), [X], "an index inside its axis"),
        (lambda c, x: views.slice_(c, x, 0, None, None, -1), [X], "take a positive step"),
        (lambda c, x: views.as_strided(c, x, [5], [5]), [X], "a view that lies inside its operand"),
        (lambda c, x: views.as_strided(c, x, [5], [1], -1), [X], "memory outside its operand"),
        (lambda c, x: reductions.max_and_argmax(c, x, 0), [EMPTY], "at least one element"),
        (data_dependent.nonzero, [X], "a size that depends on an array's values"),
    ],
)
def test_an_operator_refuses_through_its_context(call, arrays, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        generic(call, *arrays)(*arrays)
