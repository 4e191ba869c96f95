"""Derived kernels keep the rule too. torch gives each expected value."""

import pytest
import torch
from torch.testing import assert_close
from tvm import te, topi

import dlhub
from support.kernels import each


def assert_same_gradients(function, reference, *inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    floats = [x for x in inputs if x.requires_grad]
    both = (
        torch.autograd.grad(f(*inputs).sum(), floats, allow_unused=True, materialize_grads=True)
        for f in (function, reference)
    )
    assert_close(*both, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_of_a_multiply_and_add_finds_its_winner(kernel, name, dtype):
    def extreme(x, w, b):
        r = te.reduce_axis((0, x.shape[0]))
        return te.compute(
            b.shape, lambda i: getattr(te, name)(x[r] * w[i] + te.exp(b[i]) - b[i] * b[i], r)
        )

    def reference(x, w, b):
        return getattr(x * w[:, None] + (b.exp() - b * b)[:, None], f"a{name}")(1)

    generator = torch.Generator().manual_seed(0)
    inputs = (torch.randn(n, generator=generator, dtype=dtype) for n in (203, 51, 51))
    assert_same_gradients(kernel(extreme), reference, *inputs)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (
            lambda c, x: te.if_then_else(c > 0, x * 2, x * 3),
            lambda c, x: torch.where(c > 0, x * 2, x * 3),
        ),
        (
            lambda c, x: te.if_then_else(c != c, x * 2, x * 3),
            lambda c, x: torch.where(c != c, x * 2, x * 3),
        ),
        (te.max, torch.maximum),
        (te.min, torch.minimum),
        (lambda c, x: c * x * 0 + x / 0.0, lambda c, x: c * x * 0 + x / 0.0),
    ],
)
def test_a_gradient_takes_the_values_branch_at_a_nan(kernel, function, reference):
    condition = torch.tensor([torch.nan, -1, 2, torch.inf] * 9)
    assert_same_gradients(kernel(each(function)), reference, condition, torch.ones(36))


def test_a_wrapped_window_of_any_function(kernel):
    def ring(x):
        r = te.reduce_axis((0, 3))
        return te.compute(x.shape, lambda i: te.sum(te.exp(x[(i - r) % x.shape[0]]) * x[i], r))

    for length in (2, 7, 40):
        reference = lambda x: sum(x.roll(r).exp() for r in range(3)) * x  # noqa: E731
        assert_same_gradients(kernel(ring, "x: T[n]"), reference, torch.linspace(-1, 1, length))


def test_topis_scatter_add():
    @dlhub.kernel(signature="x: T[e, d], ids: I[e]")
    def squares(x, ids):
        zeros, places = (
            topi.full((4, x.shape[1]), x.dtype, 0),
            te.compute(x.shape, lambda i, j: ids[i]),
        )
        totals = topi.scatter_elements(zeros, places, x, 0, "add")
        return totals * totals

    def reference(x, ids):
        return torch.zeros(4, 2).index_add(0, ids, x) ** 2

    assert_same_gradients(squares, reference, torch.arange(6.0).view(3, 2), torch.tensor([3, 1, 3]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.uint8])
def test_vmap_of_a_branch_on_integers(dtype):
    @dlhub.kernel
    def differences(x):
        return te.compute(x.shape, lambda i: x[i] - te.if_then_else(i > 0, x[i - 1], 0))

    x = torch.tensor([[5, 1, 100], [0, 127, 3]], dtype=dtype)
    assert_close(torch.vmap(differences)(x), x.diff(prepend=x[:, :1] * 0))
