"""Kernels under eager autograd and torch.func."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transforms import zoo

import dlhub
from support import kernels


def leaf(*shape, seed=0):
    return torch.tensor(zoo.values(*shape, seed=seed), requires_grad=True)


def test_first_and_second_derivatives_pass_gradcheck():
    inputs = tuple(leaf(5, seed=seed).double() for seed in (0, 1))
    assert torch.autograd.gradcheck(zoo.product("float64"), inputs)
    assert torch.autograd.gradgradcheck(zoo.product("float64"), inputs)


def test_gradients_match_torch_for_strided_and_named_arguments():
    a, b = leaf(3, 4), leaf(5, 4, seed=1)
    ours = torch.autograd.grad(zoo.matmul()(b=b.T, a=a).sin().sum(), (a, b))
    assert_close(ours, torch.autograd.grad((a @ b.T).sin().sum(), (a, b)))


def test_scalars_integers_and_several_outputs():
    x, k = leaf(4), torch.arange(4, dtype=torch.int32)
    y, sign = zoo.mixed()(x, 3, k)
    assert_close(sign, (x > 0).int())
    y.sum().backward()
    assert_close(x.grad, 3.0 * k)


def test_repeated_calls_each_keep_their_own_scalars():
    mixed, x, k = zoo.mixed(), leaf(4), torch.ones(4, dtype=torch.int32)
    calls = [mixed(x, 1.0, k), mixed(x, 2, k), mixed(x, k=k, scale=3.0), mixed(k=k, x=x, scale=4)]
    assert [torch.autograd.grad(y.sum(), x)[0][0] for y, _ in calls] == [1, 2, 3, 4]
    for call, message in [
        (lambda: mixed(x, 1.0), "k is missing"),
        (lambda: mixed(x, 1.0, k, x=x), "x was given twice"),
        (lambda: mixed(x, True, k), "scale must be a scalar"),
        (lambda: mixed(x, 1.0, k[:2]), r"k must be int32\[n=4\]"),
    ]:
        with pytest.raises(dlhub.ArgumentError, match=message):
            call()


def test_a_compiled_function_with_a_signature_is_differentiated():
    x, y = leaf(5), leaf(5, seed=1)
    zoo.stranger()(x[1:], y[1:]).sum().backward()
    assert_close(x.grad[1:], y[1:])


def test_an_absent_optional_output_is_none_for_the_rule():
    def body(x, y, extra):
        y[:] = 2 * x

    kernel = zoo.in_numpy(body, "x: f32[n], out y: f32[n], out extra: f32[n] | None")
    seen = []
    kernel.defvjp(lambda inputs, outputs, grads: seen.append((outputs, grads)) or 2 * grads[0])
    x = leaf(3)
    y, extra = kernel(x, extra=None)
    y.sum().backward()
    assert extra is None
    assert [pair[1] for pair in seen[0]] == [None, None]
    assert_close(x.grad, torch.full((3,), 2.0))


def test_without_a_rule_the_call_succeeds_and_backward_names_defvjp():
    x, add = leaf(4), dlhub.kernel(zoo.compiled_add())
    for z in (add(x, x), add(x, x)):  # only the first takes the general path
        assert_close(z, x + x)
        with pytest.raises(dlhub.Error, match=r"kernel has no gradient rule.*kernel\.defvjp"):
            z.sum().backward()


@pytest.mark.parametrize(("rule", "message"), zoo.WRONG_RULES)
def test_a_wrong_rule_is_named(rule, message):
    z = zoo.with_rule(rule)(leaf(4), torch.ones(4))
    with pytest.raises(dlhub.ArgumentError, match=message):
        z.sum().backward()


def test_changing_a_saved_input_makes_backward_raise():
    x, y = leaf(4), torch.ones(4)
    z = zoo.product()(x, y)
    zoo.axpy()(1.0, torch.ones(4), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


def test_a_write_is_refused_while_a_gradient_is_tracked():
    x, given = leaf(4), torch.zeros(4)
    for call, name in [
        (lambda: zoo.product()(x, x, out=given), "z"),
        (lambda: zoo.product()(given, given, out=x * 1), "z"),
        (lambda: zoo.product()(x, x, out=np.zeros(4, np.float32)), "z"),
        (lambda: zoo.axpy()(1.0, x, given), "y"),
    ]:
        with pytest.raises(dlhub.ArgumentError, match=f"{name} is written in place.*no_grad"):
            call()
    assert not given.any()
    with torch.no_grad():
        zoo.axpy()(1.0, x, given)
    assert_close(given, x)


def test_an_update_that_outputs_names_is_differentiated():
    x, start = leaf(4), leaf(4, seed=1)
    y = start.clone()
    assert zoo.scale_in_place()(x, y) is y
    expected = start * x.flip(0)
    assert_close(y, expected)
    ours, theirs = (torch.autograd.grad(z.sin().sum(), (x, start)) for z in (y, expected))
    assert_close(ours, theirs)
    with pytest.raises(dlhub.ArgumentError, match="y is updated in place, got a leaf"):
        zoo.scale_in_place()(x, start)


def test_a_tracked_integer_scalar_is_refused_by_name():
    with pytest.raises(dlhub.ArgumentError, match="m must be a plain number"):
        zoo.head()(leaf(2), leaf())


def test_without_a_signature_a_tracked_call_needs_outputs():
    x = leaf(3)
    with pytest.raises(dlhub.ArgumentError, match=r"no signature.*Add one"):
        dlhub.kernel(kernels.compiled(kernels.add()))(x, x, torch.zeros(3))
    total = zoo.in_numpy(lambda arrays: [sum(arrays), 7], outputs=())
    y, seven = total([x, x])
    assert seven == 7
    assert_close(y, 2 * x)
    with pytest.raises(dlhub.Error, match="defvjp"):
        y.sum().backward()


def test_a_returned_tensor_takes_the_rule():
    double = zoo.in_numpy(lambda x: 2 * x, "x: f32[n]")
    double.defvjp(lambda inputs, outputs, grads: (2 * grads[0],))
    x = leaf(3)
    double(x).sum().backward()
    assert_close(x.grad, torch.full((3,), 2.0))


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_another_frameworks_array_is_a_constant(make):
    x, constant = leaf(4), make(zoo.values(4, seed=1))
    z = zoo.product()(constant, x)
    if make is np.array:
        constant[:] = 0
    z.sum().backward()
    assert_close(x.grad, torch.tensor(zoo.values(4, seed=1)))


def test_a_tracked_result_stays_in_torch():
    x = leaf(4)
    assert zoo.product()(x, x, to="torch").requires_grad
    with pytest.raises(dlhub.ArgumentError, match=r"to must be 'torch'.*got numpy"):
        zoo.product()(x, x, to="numpy")


def test_torch_func():
    product, xs, y = zoo.product(), torch.tensor(zoo.values(4, 3)), torch.tensor(zoo.values(4))

    def cube(x):
        return product(product(x, x), x).sum()

    assert_close(torch.vmap(product, in_dims=(1, None))(xs, y), xs.T * y)
    assert_close(torch.vmap(torch.func.grad(cube))(xs), 3 * xs**2)
    assert_close(torch.func.grad(lambda xs: torch.vmap(cube)(xs).sum())(xs), 3 * xs**2)
    assert_close(torch.func.jacrev(torch.func.jacrev(cube))(y), torch.diag(6 * y))
    assert torch.vmap(product)(xs[:0], xs[:0]).shape == (0, 3)
    assert_close(torch.vmap(zoo.scale_in_place())(xs, xs.clone()), xs * xs.flip(1))


def test_a_tensor_that_outlived_its_transform_is_an_ordinary_one():
    kept, x = [], leaf(4)
    torch.func.grad(lambda x: kept.append(2 * x) or x.sum())(x)
    assert dlhub.convert(kept[0], "numpy").tolist() == (2 * x).tolist()
    product = zoo.product()
    for _ in range(2):
        assert_close(torch.autograd.grad(product(kept[0], x).sum(), x, retain_graph=True)[0], 4 * x)


def test_backward_through_vmap():
    xs = leaf(3, 4)
    torch.vmap(zoo.product())(xs, xs).sum().backward()
    assert_close(xs.grad, 2 * xs)


def test_checkpointing_and_dispatch_modes():
    x = leaf(4)
    checkpoint(zoo.product(), x, x, use_reentrant=False).sum().backward()
    with FlopCounterMode(display=False):
        zoo.product()(x, x).sum().backward()
    assert_close(x.grad, 4 * x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_unsupported_transforms_raise():
    x, product = torch.ones(4), zoo.product()
    with pytest.raises(dlhub.ArgumentError, match="product has no forward-mode"):
        torch.func.jvp(product, (x, x), (x, x))
    with forward_ad.dual_level():
        with pytest.raises(dlhub.ArgumentError, match="forward-mode"):
            product(forward_ad.make_dual(x, x), x)
        with pytest.raises(dlhub.ArgumentError, match="forward-mode"):
            product(forward_ad.make_dual(x, x), leaf(4))
        with pytest.raises(dlhub.ArgumentError, match="written in place"):
            zoo.axpy()(1.0, forward_ad.make_dual(x, x), x.clone())
    if torch.__version__ < "2.16":  # which has no such tracer
        with pytest.raises(dlhub.ArgumentError, match=r"torch\.jit\.trace"):
            torch.jit.trace(lambda x: product(x, x), x)


def test_a_graph_keeps_its_kernel_and_nothing_else_does():
    kernel, x = zoo.with_rule(lambda inputs, outputs, grads: grads * 2), leaf(4)
    z, alive = kernel(x, x), weakref.ref(kernel)
    del kernel
    gc.collect()
    z.sum().backward()
    assert_close(x.grad, torch.full((4,), 2.0))
    del z
    gc.collect()
    assert alive() is None
