"""One small network, as an Equinox block inside a torch model and as JAX alone would train it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import dlhub

RATE = 0.01


def batch(step):
    x = np.random.default_rng(step).standard_normal((8, 4)).astype(np.float32)
    return x, np.sin(x.sum(1, keepdims=True))


def weights(seed=0):
    """The block, and the matrix that follows it."""
    first, second = jax.random.split(jax.random.key(seed))
    return eqx.nn.MLP(4, 6, 8, 1, jnp.tanh, key=first), jax.random.normal(second, (1, 6))


@eqx.filter_jit
def run_block(block, x):
    return jax.vmap(block)(x)


def torch_model(seed=0):
    block, matrix = weights(seed)
    head = torch.nn.Linear(6, 1, bias=False)
    head.weight.data = torch.tensor(np.asarray(matrix))
    return torch.nn.Sequential(dlhub.torch_module(run_block, block), head)


def torch_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(torch.tensor(x)), torch.tensor(y))
    loss.backward()
    optimizer.step()
    return loss.item()


def train_in_jax(steps):
    """The loss of each step, and the last weights."""
    adam, model, losses = optax.adam(RATE), weights(), []

    @eqx.filter_value_and_grad
    def loss_of(model, x, y):
        return ((run_block(model[0], x) @ model[1].T - y) ** 2).mean()

    @eqx.filter_jit
    def update(model, moments, x, y):
        loss, grads = loss_of(model, x, y)
        updates, moments = adam.update(grads, moments)
        return eqx.apply_updates(model, updates), moments, loss

    moments = adam.init(eqx.filter(model, eqx.is_array))
    for step in range(steps):
        model, moments, loss = update(model, moments, *batch(step))
        losses.append(float(loss))
    return losses, model
