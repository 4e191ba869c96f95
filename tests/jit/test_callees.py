"""A kernel's function calls other kernels: their values, their sizes and their gradient rules."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import dlhub
from support.kernels import script

X = np.sin(np.arange(12, dtype="float32")).reshape(3, 4)
ROW_SUMS = """
@T.prim_func(s_tir=True)
def row_sums(x_handle: T.handle, scale: T.float32, y_handle: T.handle):
    n, m = T.int32(), T.int32()
    x = T.match_buffer(x_handle, (n, m), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    squares = T.alloc_buffer((n, m), "float32")
    for i, j in T.grid(n, m):
        squares[i, j] = x[i, j] * x[i, j]
    for i in range(n):
        y[i] = 0
        for j in range(m):
            y[i] = y[i] + squares[i, j] * scale
"""
ADD_TO = """
@T.prim_func(s_tir=True)
def add_to(x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in range(n):
        y[i] = y[i] + x[i]
"""


@dlhub.kernel
def product(a, b, scale=1.0):
    return topi.matmul(a, b) * scale


@dlhub.jit
def centered(x, axis=-1):
    return {"x": x - (mean := x.mean(axis, keepdims=True)), "mean": mean}


def test_a_jit_function_calls_te_and_a_primfunc_for_every_size():
    row_sums = dlhub.kernel(script(ROW_SUMS))

    @dlhub.jit
    def outer(x, a):
        return row_sums(product(x[1:], x.T, a), 2.0) + row_sums(x, a / 2)[1:]

    def reference(x, a):
        return ((x[1:] @ x.T * a) ** 2).sum(1) * 2 + (x * x).sum(1)[1:] * a / 2

    for x in (X, X.T[:2], np.tile(X, (3, 2))):
        x = np.ascontiguousarray(x)
        assert_allclose(outer(x, 0.5), reference(x, 0.5), rtol=1e-5)
        assert outer.specialize(x, 0.5) is outer.specialize(X, 0.1)


def test_a_gradient_is_derived_through_a_callee():
    row_sums, x = dlhub.kernel(script(ROW_SUMS)), torch.tensor(X, requires_grad=True)
    kernel = dlhub.jit(lambda x: row_sums(np.sin(x[1:]), 2.0))
    found, wanted = (torch.autograd.grad(y.sum(), x) for y in (kernel(x), 2 * x[1:].sin() ** 2))
    torch.testing.assert_close(found, wanted)


def test_a_te_function_calls_jit_and_a_primfunc():
    row_sums = dlhub.kernel(script(ROW_SUMS))
    outer = dlhub.kernel(lambda x, a: row_sums(centered(x * 2, axis=0)["x"], a) + 1)
    assert_allclose(outer(X, 0.5), ((2 * (X - X.mean(0))) ** 2).sum(1) / 2 + 1, rtol=1e-5)


def test_a_primfunc_of_blocks_with_int32_sizes_is_a_callee():
    x = te.placeholder((te.var("n"), 2 * te.var("m")))
    function = te.create_prim_func(
        [x, topi.nn.softmax(te.compute(x.shape, lambda i, j: x[i, j] * j))]
    )
    softmax, terms = dlhub.kernel(function), np.exp(X[1:] * np.arange(4))
    found = dlhub.jit(lambda x: softmax(x[1:]))(X)
    assert_allclose(found, terms / terms.sum(1, keepdims=True), rtol=1e-5)


def test_a_callee_is_fused_with_its_caller():
    double = dlhub.kernel(lambda x: x * 2)
    kernel = dlhub.jit(lambda x: double(x + 1) - 3)
    assert_array_equal(kernel(X), (X + 1) * 2 - 3)
    assert "alloc_buffer" not in kernel.script(X)


def test_a_half_type_is_rounded_at_a_call():
    same = dlhub.kernel(lambda x: x * 1)
    assert dlhub.jit(lambda x: same(x + 1) - x)(np.float16([1, 2048])).tolist() == [1, 0]


def test_a_callee_writes_through_a_view():
    add_to = dlhub.kernel(script(ADD_TO))
    kernel, x = dlhub.jit(lambda x: add_to(x[0], x[-1])), X.copy()
    assert kernel(x) is None
    assert_array_equal(x, [X[0], X[1], X[2] + X[0]])


def test_a_size_that_the_callee_needs_is_static_in_its_caller():
    ruled = dlhub.jit(lambda x: sum(x[k] * k for k in range(len(x))))
    ruled.defvjp(lambda inputs, outputs, grads: None)
    kernel = dlhub.jit(lambda x: ruled(x[1:]))
    for x in (X, X.T.copy()):
        assert_allclose(kernel(x), np.arange(len(x) - 1) @ x[1:], rtol=1e-6)


def rounding(kernel):
    """The kernel, with a rule that passes `scale` times the gradient. The derived one is 0."""
    kernel.defvjp(lambda inputs, outputs, grads: (grads[0] * inputs[1], None))
    return kernel


def test_a_callee_keeps_its_rule_in_torch_and_jax():
    rounded = rounding(dlhub.kernel(lambda x, scale: topi.floor(x * scale)))

    def function(np, rounded, x, w):
        return (rounded(np.sin(rounded(x * w, 4.0)) + x, 3.0) * w).sum() + x.sum()

    def straight_through(x, scale):
        return x * scale + (torch.floor(x * scale) - x * scale).detach()

    kernel = dlhub.jit(lambda x, w: function(np, rounded, x, w))
    arrays = X, X[1] + 0.1
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    wanted = torch.autograd.grad(function(torch, straight_through, *tensors), tensors)
    torch.testing.assert_close(torch.autograd.grad(kernel(*tensors), tensors), wanted)
    found = jax.jit(jax.grad(kernel, (0, 1)))(*map(jnp.asarray, arrays))
    torch.testing.assert_close(dlhub.convert(found, "torch"), wanted)


def test_a_rule_may_be_torchs_own_and_may_come_later():
    double = dlhub.kernel(lambda x: x * 2)
    outer = dlhub.kernel(lambda x, a: double(x * a))
    x = torch.tensor([1.0, -2], requires_grad=True)
    assert torch.autograd.grad(outer(x, 3.0).sum(), x)[0].tolist() == [6, 6]
    double.defvjp(lambda inputs, outputs, grads: torch.sign(outputs[0]) * grads[0])
    assert torch.autograd.grad(outer(x, 3.0).sum(), x)[0].tolist() == [3, -3]
    by_example = torch.vmap(torch.func.grad(lambda x: outer(x, 3.0).sum()))
    assert by_example(torch.stack([x, -x])).tolist() == [[3, -3], [-3, 3]]


def test_a_second_derivative_keeps_the_rule_too():
    rounded = rounding(dlhub.jit(lambda x, scale: np.floor(x * scale)))
    x = torch.tensor([1.5, 2], requires_grad=True)
    y = dlhub.jit(lambda x: (rounded(x * x, 2.0) * x).sum())(x)
    (gradient,) = torch.autograd.grad(y, x, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == (12 * x).tolist()


def test_a_rule_is_never_passed_over(tmp_path):
    rounded = rounding(dlhub.jit(lambda x, scale: np.floor(x * scale)))
    x = torch.tensor(X, requires_grad=True)
    kernel = dlhub.jit(lambda x: rounded(x, 2.0) + x)
    with pytest.raises(dlhub.ArgumentError, match="rule"):
        torch.func.jvp(kernel, (x.detach(),), (x.detach(),))
    with pytest.raises(dlhub.ArgumentError, match="rule"):
        dlhub.save(tmp_path / "never.so", {"k": kernel.specialize(x)}, gradients=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: product(x, x), "must be equally long"),
        (lambda k, x: k(x.astype("float64"), 1.0), "x must be float32[n, m], got float64[3, 4]"),
        (lambda k, x: k(x[0], 1.0), "Reshape it to rank 2"),
        (lambda k, x: k(x, x[0, 0]), "scale must be a number, got an array's values"),
        (lambda k, x: k(x), "scale is missing"),
        (lambda k, x: k(x, 1.0, out=x[0]), "row_sums's y to be float32[n] (m == n)"),
    ],
)
def test_a_call_that_doesnt_fit_is_refused_at_its_line(call, message):
    row_sums = dlhub.kernel(script(ROW_SUMS))
    with pytest.raises(dlhub.ArgumentError, match=re.escape(message)) as caught:
        dlhub.jit(lambda x: call(row_sums, x))(X.copy())
    assert re.search(r"at test_callees.py:\d+, in `", str(caught.value))


def test_a_kernel_without_source_is_refused():
    loaded = pickle.loads(pickle.dumps(dlhub.kernel(script(ADD_TO))))
    with pytest.raises(dlhub.ArgumentError, match=r"compiled already.*one after the other"):
        dlhub.jit(lambda x: loaded(x[0], x[1]))(X.copy())
