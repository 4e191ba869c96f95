"""Python inside a generic kernel gives the right answer or a refusal, and never a silent guess."""

import dataclasses
import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi
from tvm.te import sum as imported_sum

import dlhub
from support.kernels import each

X = np.float32([1, 2, 3])


@pytest.mark.parametrize(
    "decide",
    [
        lambda x, y, p: p == 2.0,
        lambda x, y, p: p != 2.0,
        lambda x, y, p: p in (1.0, 2.0),
        lambda x, y, p: x.shape[0] == 3,
        lambda x, y, p: x.shape[0] % 2 != 0,
        lambda x, y, p: x.shape[0] == y.shape[0],
        lambda x, y, p: x.shape[0] == 2 or x.shape[0] == 3,
        lambda x, y, p: x.shape[0] in [1, 3],
        lambda x, y, p: x.shape[0] in {1, 3},
        lambda x, y, p: {3: True}.get(x.shape[0]),
        lambda x, y, p: 3 in x.shape,
        lambda x, y, p: x.shape == y.shape,
        lambda x, y, p: x.shape != (3,),
        lambda x, y, p: tuple(x.shape) == tuple(y.shape),
        lambda x, y, p: x[0] == 1,
        lambda x, y, p: x[0] == x[0],
        lambda x, y, p: x == y,
        lambda x, y, p: x != 0,
    ],
)
def test_a_branch_on_what_only_a_call_knows_is_refused(decide):
    kernel = dlhub.kernel(
        lambda x, y, p: x if decide(x, y, p) else -x, "x: T[n], y: T[m], p: float32"
    )
    with pytest.raises(dlhub.ArgumentError, match=r"test_tracing\.py:\d+.*te\.if_then_else"):
        kernel(X, X, 2.0)


def test_an_integer_scalar_may_be_negative():
    kernel = dlhub.kernel(lambda x, axis: x if axis == -1 else -x, "x: T[n], axis: int32")
    with pytest.raises(dlhub.ArgumentError, match="known only in a call"):
        kernel(X, -1)


def test_a_sum_of_bools_is_a_count_or_is_refused():
    assert dlhub.kernel(lambda x: topi.sum(x != 2))(X) == 2
    r = te.reduce_axis((0, 3))
    with pytest.raises(dlhub.ArgumentError, match=r"astype\('int32'\)"):
        dlhub.kernel(lambda x: te.compute((), lambda: te.sum(x[r] > 1, r)))(X)


def test_a_branch_on_an_index_is_refused():
    def border(x):
        return te.compute(x.shape, lambda i: x[i] * 0 if i == 0 or i == 2 else x[i])

    with pytest.raises(dlhub.ArgumentError, match=r"i == 0 or i == 2.*te\.if_then_else"):
        dlhub.kernel(border)(X)


def test_what_holds_in_every_call_is_decided():
    @dlhub.kernel(signature="x: T[n, 3], y: T[n], z: T[2*n], axis: any")
    def checked(x, y, z, axis):
        assert x.shape[0] == y.shape[0]
        assert x.shape[1] == 3
        assert z.shape[0] == 2 * y.shape[0]
        assert z.shape[0] != 2 * y.shape[0] + 1
        assert x.shape != y.shape
        assert x.shape[0] != None  # noqa: E711
        return topi.sum(x, axis)

    assert checked(np.ones((2, 3)), np.ones(2), np.ones(4), 1).tolist() == [3, 3]


def test_without_a_signature_sizes_are_known_to_be_equal_or_to_be_one():
    @dlhub.kernel
    def kind(x, y):
        return x * (1 if x.shape[0] == 1 else 2 if x.shape == y.shape else 3)

    for _ in range(2):
        assert [kind(np.ones(n), np.ones(m))[0] for n, m in [(1, 4), (4, 4), (4, 5)]] == [1, 2, 3]
    special = kind.specialize(np.ones(4), np.ones(5))
    assert special(np.ones(6), np.ones(2))[0] == 3
    for n, m in [(1, 4), (4, 4)]:
        with pytest.raises(dlhub.ArgumentError, match="Specialize the generic kernel for these"):
            special(np.ones(n), np.ones(m))


def test_equality_of_tensors_is_elementwise():
    y = np.float32([1, np.nan, 4])
    results = dlhub.kernel(lambda x, y: (x * (x != 2), x == y, y == y, 2 == x))(X, y)  # noqa: SIM300
    assert_array_equal(results, [X * (X != 2), y == X, y == y, X == 2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: te.sum(x, axis=1),
        lambda x: te.sum(x, 0),
        lambda x: imported_sum(x, axis=1),
        lambda x: te.max(x, axis=1),
        lambda x: te.compute(x.shape, lambda i, j: te.sum(x[i, j], axis=1)),
        lambda x: te.compute(x.shape, lambda i, j: te.min(x[i, j], axis=0)),
    ],
)
def test_a_number_is_no_axis_of_a_te_reduction(function):
    with pytest.raises(dlhub.ArgumentError, match=r"te\.reduce_axis.*topi\.sum\(x, axis\)"):
        dlhub.kernel(function)(np.ones((2, 3)))


def test_a_static_float_has_a_variant_for_each_value():
    scale = dlhub.kernel(lambda x, p: x * p, "x: T[n], p: any")
    for p in [2.0, 3.0, 0.0, -0.0, 2, 0.5] * 2:
        assert scale(X, p).tobytes() == (X * p).tobytes()
        assert scale(torch.ones(1, requires_grad=True), p).item() == p


@pytest.mark.parametrize(
    "expression",
    [
        lambda t, p: t * p,
        lambda t, p: t * (p / 3 + 0.1),
        lambda t, p: t * 1e-9 + 1e300 * p,
        lambda t, p: t / (p * p),
    ],
)
def test_a_python_float_keeps_its_digits_in_float64_arithmetic(expression):
    ticks = np.int64([1_700_000_000_123_456_789, 1])
    kernel = dlhub.kernel(lambda t, p: each(lambda t: expression(t.astype("float64"), p))(t))
    for p in (1e-9, 0.3):
        assert_array_equal(kernel(ticks, p), expression(ticks.astype(float), p), strict=True)


def test_so_does_one_that_meets_an_index_first():
    ramp = dlhub.kernel(
        lambda t, dt: te.compute(t.shape, lambda i: t[i].astype("float64") + i * dt)
    )
    assert_array_equal(ramp(np.int32([5, 6, 7]), 0.1), np.int32([5, 6, 7]) + np.arange(3) * 0.1)


def test_python_floats_are_combined_before_they_join_float32():
    decay, x = dlhub.kernel(lambda x, beta: x * (1 - beta) + beta), X * 1000
    assert_array_equal(decay(x, 0.9999), x * (1 - 0.9999) + 0.9999, strict=True)
    by_beta = jax.jit(jax.grad(lambda beta: decay(jnp.asarray(X), beta).sum()))
    assert_allclose(by_beta(0.5), (1 - X).sum())


def test_such_a_float_may_still_be_traced_by_jax():
    decay, x = dlhub.kernel(lambda x, beta: each(lambda x: x * x * (1 - beta))(x)), jnp.asarray(X)
    by_x = jax.grad(lambda x, beta: decay(x, beta).sum())
    assert_allclose(jax.grad(lambda beta: by_x(x, beta).sum())(0.25), -2 * X.sum())
    assert_allclose(jax.vmap(decay, (None, 0))(x, x), X * X * (1 - X[:, None]))


SCALE, OPTIONS = 2.0, {"shift": 0.0}


def helper(x):
    return x * SCALE + OPTIONS["shift"]


def test_every_variant_sees_a_global_that_was_rebound(monkeypatch):
    kernel = dlhub.kernel(lambda x: helper(x))

    def results():
        tracked = torch.ones(2, requires_grad=True)
        return [
            y.flatten()[0].item() for y in map(kernel, [np.ones(2), np.ones((2, 3)), tracked] * 2)
        ]

    assert kernel(np.ones(2))[0] == kernel(np.ones(2))[0] == 2
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    assert results() == [10] * 6
    monkeypatch.setitem(OPTIONS, "shift", 1.0)
    assert results() == [11] * 6


def test_so_is_a_closures_variable_and_an_attribute():
    @dataclasses.dataclass
    class Layer:
        gain: float

        def scaled(self, x):
            return x * self.gain

    factor, config, layer = 2, types.SimpleNamespace(factor=2), Layer(2)
    functions = [lambda x: x * factor, lambda x: x * config.factor, layer.scaled]
    functions += [functools.partial(Layer.scaled, layer), lambda x: layer.scaled(x)]
    kernels = list(map(dlhub.kernel, functions))
    assert [kernel(X)[0] for kernel in kernels * 2] == [2] * 10
    factor = config.factor = layer.gain = 5
    assert [kernel(X)[0] for kernel in kernels * 2] == [5] * 10


def test_an_equal_value_or_the_functions_own_change_is_no_reason_to_trace_again():
    traces, factor = 0, float("2.5")

    @dlhub.kernel
    def counting(x):
        nonlocal traces
        traces += 1
        return x * factor

    for _ in range(3):
        factor = float("2.5")
        assert counting(X)[0] == 2.5
    assert traces == 1


def test_another_thread_may_trace_and_use_tvm_meanwhile():
    inside, proceed, seen = threading.Event(), threading.Event(), []

    @te.tag_scope("elemwise")
    def slow(x):
        inside.set(), proceed.wait(30)
        return te.compute(x.shape, lambda i: x[i] + 1)

    threads = [
        threading.Thread(target=lambda f=f: seen.append(dlhub.kernel(lambda x: f(x))(X).tolist()))
        for f in (slow, topi.nn.relu)
    ]
    threads[0].start(), inside.wait(30), threads[1].start()
    assert not te.var("n") == 3  # noqa: SIM201  (TVM's own answer, on this thread)
    threads[1].join(0.2), proceed.set()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [[1, 2, 3], [2, 3, 4]]


def test_tvm_is_left_as_it_was_after_an_error():
    with pytest.raises(dlhub.ArgumentError):
        dlhub.kernel(lambda x: x if x.shape[0] == 3 else -x)(X)
    x = te.placeholder((3,), "uint8")
    assert (x == 2, str((x + 1).dtype), te.sum is imported_sum) == (False, "int32", True)
