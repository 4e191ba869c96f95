"""`torch_module`: a JAX function that trains in torch as it does in JAX."""

import copy
import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from mixing import blocks
from numpy.testing import assert_allclose
from torch.testing import assert_close

import dlhub


def scaled(params, x):
    return x * params["scale"]


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_an_equinox_block_trains_in_torch_as_in_jax_and_resumes():
    model = blocks.torch_model()
    optimizer = torch.optim.Adam(model.parameters(), blocks.RATE)
    losses = [blocks.torch_step(model, optimizer, *blocks.batch(step)) for step in range(4)]
    weights, moments = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
    model = blocks.torch_model(seed=1)
    optimizer = torch.optim.Adam(model.parameters(), blocks.RATE)
    model.load_state_dict(weights), optimizer.load_state_dict(moments)
    losses += [blocks.torch_step(model, optimizer, *blocks.batch(step)) for step in range(4, 8)]

    expected, (block, _) = blocks.train_in_jax(8)
    assert_allclose(losses, expected, rtol=1e-4)
    weight = model.get_parameter("0.layers.1.weight").detach()
    assert_allclose(weight, block.layers[1].weight, atol=1e-5)


def counting(params, state, x):
    """Batch statistics, a count and dropout's key."""
    key, used = jax.random.split(state["key"])
    y = jnp.tanh(x @ params["w"] - state["mean"]) * jax.random.bernoulli(used, 0.8, x.shape)
    mean = 0.9 * state["mean"] + 0.1 * jax.lax.stop_gradient(y).mean(0)
    return y, {"key": key, "mean": mean, "n": state["n"] + 1}


def test_state_and_random_keys_follow_jax_step_for_step():
    params = {"w": jnp.eye(4)}
    state = {"key": jax.random.key(0), "mean": jnp.zeros(4), "n": jnp.int32(0)}
    module, sgd = dlhub.torch_module(jax.jit(counting), params, state), optax.sgd(0.1)

    @jax.jit
    def twice(params, state, x):
        y, state = counting(params, state, x)
        z, state = counting(params, state, y)
        return (z**2).mean(), state

    for step in range(3):
        x, module = blocks.batch(step)[0], saved_and_loaded(module) if step == 1 else module
        module.zero_grad()
        module(module(torch.tensor(x))).square().mean().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
        grads, state = jax.grad(twice, has_aux=True)(params, state, x)
        params = optax.apply_updates(params, sgd.update(grads, sgd.init(params))[0])
        assert_allclose(module.w.detach(), params["w"], atol=1e-6)
        assert_allclose(module.mean, state["mean"], atol=1e-6)
    assert (module.n.item(), module.mean.requires_grad) == (6, False)


def test_leaves_are_named_by_their_paths():
    params = {"layers": [{"w": np.ones(2)}, {"a.b": jnp.arange(2)}], "act": jax.nn.relu}
    module = dlhub.torch_module(print, params, {"layers": [{"mean": jnp.zeros(2)}]})
    trained = {name: each.requires_grad for name, each in module.named_parameters()}
    assert trained == {"layers.0.w": True, "layers.1.a.b": False}
    assert [name for name, _ in module.named_buffers()] == ["layers.0.mean"]
    assert list(dlhub.torch_module(jnp.multiply, jnp.ones(2)).state_dict()) == ["params"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_weights_of_its_own(duplicate):
    params = eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0))
    module = dlhub.torch_module(eqx.filter_jit(lambda mlp, x: mlp(x)), params)
    twin, x = duplicate(module), blocks.batch(0)[0][0]
    torch.nn.init.zeros_(module.get_parameter("layers.1.weight"))
    assert_allclose(twin(torch.tensor(x)).detach(), params(x), atol=1e-6)
    assert_allclose(module(torch.tensor(x)).detach(), params.layers[1].bias)


def test_it_is_cast_like_any_module_and_never_narrows_floats():
    module = dlhub.torch_module(scaled, {"scale": jnp.full(2, 3.0)}).to(torch.bfloat16)
    module(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    assert_close(module.scale.grad, torch.ones(2, dtype=torch.bfloat16))
    x = torch.full((2,), 1 + 2**-40, dtype=torch.float64)
    with pytest.raises(dlhub.ExchangeError, match=r"scaled got a tensor of torch.float64.*x64"):
        module.float()(x)
    with jax.enable_x64():
        assert module.double()(x).tolist() == (3 * x).tolist()


def test_int64_indices_and_plain_keywords_reach_the_function():
    module = dlhub.torch_module(lambda table, ids, *, by: table[ids] * by, jnp.arange(3.0))
    module(torch.tensor([2, 2]), by=2).sum().backward()
    assert module.params.grad.tolist() == [0, 0, 4]
    with pytest.raises(dlhub.ExchangeError, match="int32"):
        module(torch.tensor([2**40]), by=1)


def test_it_works_under_torch_func_checkpoint_and_compile():
    module, xs = dlhub.torch_module(scaled, {"scale": jnp.ones(2)}), torch.randn(3, 2)

    def loss(weights, x):
        return torch.func.functional_call(module, weights, x).sum()

    per_example = torch.vmap(torch.func.grad(loss), (None, 0))({"scale": torch.ones(2)}, xs)
    assert_close(per_example["scale"], xs)
    torch.utils.checkpoint.checkpoint(module, xs, use_reentrant=False).sum().backward()
    torch.compile(lambda x: module(2 * x).sum(), backend="eager")(xs).backward()
    assert_close(module.scale.grad, 3 * xs.sum(0))


def test_tied_weights_keywords_and_a_dict_of_results():
    @jax.jit
    def apply(params, x, *, extra):
        return {"y": x * params["a"] * params["b"] ** 2 + extra["shift"], "largest": x.argmax()}

    module = dlhub.torch_module(apply, {"a": jnp.ones(2), "b": jnp.ones(2)})
    module.b = module.a
    found = module(torch.tensor([1.0, 2.0]), extra={"shift": torch.ones(2)})
    found["y"].sum().backward()
    assert (found["y"].tolist(), found["largest"], module.a.grad.tolist()) == ([2, 3], 1, [3, 6])


def test_a_state_under_torch_func_is_left_alone_or_passed_in():
    def shifted(scale, shift, x, *, learns=False):
        return x * scale + shift[0], shift + x if learns else shift

    module = dlhub.torch_module(shifted, jnp.full(2, 2.0), jnp.array([1, np.nan]))
    xs = torch.arange(6.0).reshape(3, 2)
    assert_close(torch.vmap(module)(xs), 2 * xs + 1)
    assert torch.func.grad(lambda x: module(x).sum())(xs[0]).tolist() == [2, 2]
    with pytest.raises(dlhub.ArgumentError, match=r"shifted updates the state.*functional_call"):
        torch.vmap(module)(xs, learns=True)

    def learn(state, x):
        return torch.func.functional_call(module, {"state": state}, x, {"learns": True})

    torch.vmap(learn)(states := torch.ones(3, 2), xs)
    assert_close(states, xs + 1)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_never_gives_the_gradient_of_other_random_numbers(is_reentrant):
    def noisy(scale, key, x):
        return x * scale * jax.random.normal(key), jax.random.split(key)[0]

    module, x = dlhub.torch_module(noisy, jnp.ones(2), jax.random.key(0)), torch.ones(2)
    y = torch.utils.checkpoint.checkpoint(
        lambda x: module(x).square(), x.requires_grad_(), use_reentrant=is_reentrant
    )
    with pytest.raises(dlhub.ArgumentError, match=r"noisy advances the state.*jax.checkpoint"):
        y.sum().backward()


def test_a_module_on_the_meta_device_is_refused_until_it_is_loaded():
    module = dlhub.torch_module(scaled, {"scale": jnp.ones(2)}).to("meta")
    with pytest.raises(dlhub.ExchangeError, match=r"scaled got a meta tensor.*to_empty"):
        module(torch.ones(2))
    module.to_empty(device="cpu").load_state_dict({"scale": torch.full((2,), 3.0)})
    assert module(torch.ones(2)).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, {}), "apply must be callable, got int"),
        ((scaled, object()), "params must be a pytree of arrays, got a object"),
        ((scaled, {"train": np.ones(1)}), "got 'train' in 'train', which is empty or taken"),
        ((scaled, {"to": {"w": np.ones(1)}}), "got 'to' in 'to.w'"),
        ((scaled, {"w": np.ones(1)}, {"w": np.ones(1)}), "got 'w' in 'w'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.torch_module(*arguments)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda x, state: x, r"must return \(result, new_state\)"),
        (lambda x, state: (x, {"a": x}), "differs only in its arrays"),
        (lambda x, state: (x, {"a": x, "b": 1}), r"got 1 in place of an array as state\['b'\]"),
        (lambda x, state: (x, {"a": x, "b": x > 0}), "state's b as float32, got bool"),
        (
            lambda x, state: (x, {"a": x, "b": x[:1]}),
            r"state's b with the shape \(2,\), got \(1,\)",
        ),
    ],
)
def test_a_wrong_state_is_refused_and_none_of_it_is_kept(returned, message):
    state = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
    module = dlhub.torch_module(lambda params, state, x: returned(x, state), {}, state)
    with pytest.raises(dlhub.ArgumentError, match=message):
        module(torch.ones(2))
    assert not module.a.any()


def test_an_integer_in_the_state_never_truncates_a_float():
    module = dlhub.torch_module(lambda params, total, x: (x, total + x.sum()), {}, jnp.int32(0))
    with pytest.raises(dlhub.ArgumentError, match="as int32, got float32"):
        module(torch.tensor([0.5]))
