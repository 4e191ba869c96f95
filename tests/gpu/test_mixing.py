"""Bridges and modules on a GPU. The oracle is the same function in its own framework."""

import copy

import cupy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from numpy.testing import assert_array_equal as equal
from torch import nn
from torch.testing import assert_close

import dlhub
from support.gpu_arrays import make, read

pytestmark = pytest.mark.gpu
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])

X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("float32"):  # as torch's are
        yield


def increment(x):
    x[-1] += 1


@pytest.mark.parametrize("home", ["torch", "cupy", "numpy"])
def test_a_write_to_a_read_only_argument_raises_and_a_read_does_not(home):
    values = np.float32([np.nan, 1, 2])
    x = make("jax", values)
    with pytest.raises(dlhub.ExchangeError, match=r"increment: args\[0\] is read-only"):
        dlhub.bridge(increment, home)(x)
    dlhub.bridge(increment, home, copy=True)(x)
    equal(read(dlhub.bridge(lambda x: x + 1, home)(x)), values + 1)
    equal(read(x), values)


@pytest.mark.parametrize("home", ["torch", "cupy"])
def test_a_write_under_jit_raises(home):
    def clipped(x):
        x[...] = x.clip(None, 1)  # which leaves the samples as they are
        return x + 0

    compiled = jax.jit(dlhub.bridge(clipped, home))
    equal(read(compiled(make("jax", np.float32([0, 1])))), [0, 1])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="is read-only"):
        compiled(make("jax", np.float32([0, 5]))).block_until_ready()


def test_a_write_through_a_copy_or_beside_a_gradient_arrives():
    reversed_ = cupy.zeros(3)[::-1]
    dlhub.bridge(increment, "torch")(reversed_)
    equal(read(reversed_), [0, 0, 1])
    x, out = torch.ones(3, device="cuda:0", requires_grad=True), torch.zeros(3, device="cuda:0")
    dlhub.bridge(lambda x, out: cupy.copyto(out, 2 * x), "cupy")(x, out)
    assert out.tolist() == [2, 2, 2]


def test_autograd_is_told_of_a_write_and_not_of_a_read():
    w, x = torch.ones(3, device="cuda:0", requires_grad=True), torch.ones(3, device="cuda:0")
    loss = (w * x).sum()
    dlhub.bridge(cupy.negative, "cupy")(x)
    assert torch.autograd.grad(loss, w, retain_graph=True)[0].tolist() == [1, 1, 1]
    dlhub.bridge(increment, "cupy")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_jaxs_capsule_is_not_written():
    x = make("jax", X).block_until_ready()
    dlhub.convert(x.__dlpack__(), "torch").add_(1)
    torch.cuda.synchronize(0)
    equal(read(x), X)


def layer(params, state, x):
    y = jnp.tanh(x @ params["w"] - state["mean"])
    return y, {"mean": 0.9 * state["mean"] + 0.1 * y.mean(0)}


@both_ways
def test_a_torch_module_trains_on_a_side_stream_as_in_jax(wrap):
    params, state = jax.device_put(({"w": X[:4]}, {"mean": X[4]}), jax.devices("cpu")[0])
    module = dlhub.torch_module(wrap(layer), params, state).to("cuda:0")
    optimizer, x = torch.optim.SGD(module.parameters(), 0.1), make("torch", X)

    def loss_of(params, state):
        y, state = layer(params, state, X)
        return (y**2).mean(), state

    torch.cuda.synchronize(0)
    with torch.cuda.stream(torch.cuda.Stream(0)):
        for _ in range(5):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
            grads, state = jax.grad(loss_of, has_aux=True)(params, state)
            params = {"w": params["w"] - 0.1 * grads["w"]}
        assert module.w.is_cuda
        assert_allclose(read(module.w.detach()), params["w"], atol=1e-5)
        assert_allclose(read(module.mean), state["mean"], atol=1e-5)


def test_a_torch_module_starts_on_its_arrays_device():
    module = dlhub.torch_module(jnp.multiply, make("jax", X))
    equal(read(module(make("torch", X)).detach()), X * X)


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()).cuda(0)


@both_ways
def test_a_jax_function_trains_as_in_torch(wrap):
    module = normalised()
    apply, params, state = dlhub.jax_function(module)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)

    @wrap
    def update(params, state, x):
        def loss_of(params):
            y, new_state = apply(params, state, x)
            return ((y - x) ** 2).mean(), new_state

        grads, state = jax.grad(loss_of, has_aux=True)(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), state

    for step in range(4):
        params, state = update(params, state, make("jax", X + step))
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x := make("torch", X + step)), x).backward()
        optimizer.step()
    for name, tensor in module.state_dict().items():
        assert (params | state)[name].device == jax.devices("cuda")[0]
        assert_allclose((params | state)[name], read(tensor), atol=1e-4, err_msg=name)


@both_ways
def test_the_key_alone_decides_what_is_drawn(wrap):
    apply, params, state = dlhub.jax_function(nn.Dropout(0.5))

    def loss_of(x, key):
        y, _ = apply(params, state, x, key=key)
        return y.sum(), y

    step, x = wrap(jax.grad(loss_of, has_aux=True)), make("jax", np.ones(1000, np.float32))
    before = torch.cuda.get_rng_state(0)
    gradient, y = jax.block_until_ready(step(x, jax.random.key(0)))
    assert torch.equal(torch.cuda.get_rng_state(0), before)
    equal(gradient, y)
    equal(step(x, jax.random.key(0))[1], y)
    assert (step(x, jax.random.key(1))[1] != y).any()
    with pytest.raises(dlhub.ArgumentError, match="got no key"):
        step(x, None)


@both_ways
def test_a_closure_over_batch_norm_and_dropout_counts_each_batch_once(wrap):
    module = normalised().append(nn.Dropout(0.25))
    twin, bridged = copy.deepcopy(module), dlhub.bridge(lambda x: module(x), "torch")
    step = wrap(jax.grad(lambda x: jnp.sin(bridged(x)).sum()))
    for seed in range(3):
        torch.manual_seed(seed)
        found = read(step(make("jax", X * (seed + 1))))
        torch.manual_seed(seed)
        twin(x := make("torch", X * (seed + 1)).requires_grad_()).sin().sum().backward()
        assert_allclose(found, read(x.grad), atol=1e-4)
    assert_close(module.state_dict(), twin.state_dict())
