"""An expression that uses its parts many times over costs what its distinct parts do."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from tvm import te

import dlhub
from dlhub._compiler.cpu import pipeline

X = torch.tensor([0.3, -0.5, 0.9], dtype=torch.float64)


def iterated(v, count):
    """As a tree it has 2 ** count leaves."""
    for _ in range(count):
        v = v * (1 - v / 8)
    return v


def in_a_sum(x):
    k = te.reduce_axis((1, x.shape[0]))
    return te.compute(x.shape, lambda i: te.sum(iterated(x[i] * x[k], 5), k))


def in_a_branch(x):
    return te.compute(x.shape, lambda i: te.if_then_else(i > 0, iterated(x[i - 1], 5), 1.0))


def in_a_scan(x):
    state = te.placeholder([x.shape[0]] * 2, x.dtype)
    first = te.compute((1, x.shape[0]), lambda _, i: x[i])
    return te.scan(first, te.compute(state.shape, lambda t, i: iterated(state[t - 1, i], 5)), state)


def test_forty_iterations_are_traced():
    kernel = dlhub.kernel(lambda x: te.compute(x.shape, lambda i: iterated(x[i], 40)))
    assert str(kernel.specialize(X).signature).count("float64") == 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (in_a_sum, lambda x: iterated(x[:, None] * x[1:], 5).sum(1)),
        (in_a_branch, lambda x: torch.cat([x.new_ones(1), iterated(x[:-1], 5)])),
        (in_a_scan, lambda x: torch.stack([x, iterated(x, 5), iterated(x, 10)])),
    ],
)
def test_values_and_gradients(function, expected):
    x = X.clone().requires_grad_()
    ours, theirs = dlhub.kernel(function)(x), expected(x)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))


def test_a_half_type_is_rounded_only_at_the_end():
    x = np.linspace(0, 1, 50).astype(np.float16)
    kernel = dlhub.kernel(lambda x: te.compute(x.shape, lambda i: iterated(x[i], 5)))
    np.testing.assert_array_equal(kernel(x), iterated(x.astype("f"), 5).astype("e"), strict=True)


def test_equal_calls_of_a_math_function_are_compiled_once(monkeypatch):
    built, build = [], pipeline.codegen_build
    monkeypatch.setattr(pipeline, "codegen_build", lambda *x: built.append(build(*x)) or built[-1])
    monkeypatch.setenv("DLHUB_CACHE_DIR", "")
    for times in (1, 4):
        dlhub.kernel(
            lambda x, n=times: te.compute(x.shape, lambda i: sum(te.sin(x[i]) for _ in range(n)))
        )(np.float32([1]))
    once, repeated = (module.inspect_source("ll").count("@sinf(") for module in built)
    assert once == repeated > 0
