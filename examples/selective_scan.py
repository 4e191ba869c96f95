"""Train Mamba's selective scan, written once as NumPy, in torch and in JAX.

The task is to hold on to the last value that was marked. It takes a step size that depends on the
input, which is what makes the scan selective.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import dlhub
from dlhub import xp

STEPS, LEARNING_RATE = 300, 0.5


def selective_scan(u: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    """`u` and `delta` are [time, batch, width], and `a`, `b` and `c` are [width, state]."""

    def step(h: Any, inputs: Any) -> tuple[Any, Any]:
        u, delta = (each[..., None] for each in inputs)
        decay = np.exp(delta * a)
        h = decay * h + (1 - decay) * b * u
        return h, (h * c).sum(-1)

    return xp.scan(step, np.zeros((*u.shape[1:], a.shape[1]), u.dtype), (u, delta))[1]


@dlhub.jit
def loss(x: Any, target: Any, to_u: Any, to_delta: Any, log_a: Any, b: Any, c: Any) -> Any:
    y = selective_scan(x @ to_u, np.logaddexp(x @ to_delta, 0), -np.exp(log_a), b, c)
    return np.mean((y.sum(-1) - target) ** 2)


def problem() -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The data, with a value and a mark of 1 or -1 at each time, and the first weights."""
    random = np.random.default_rng(0)
    values, is_marked = random.standard_normal((24, 32)), random.random((24, 32)) < 0.25
    is_marked[0] = True
    last = np.maximum.accumulate(np.arange(24)[:, None] * is_marked)
    data = [np.stack([values, 2 * is_marked - 1], -1), np.take_along_axis(values, last, 0)]
    weights = [random.standard_normal(shape) / 2 for shape in [(2, 4)] * 2 + [(4, 3)] * 3]
    return [x.astype("float32") for x in data], [w.astype("float32") for w in weights]


def train_in_torch(steps: int = STEPS) -> list[float]:
    data, weights = ([torch.tensor(each) for each in arrays] for arrays in problem())
    optimizer, curve = torch.optim.SGD([w.requires_grad_() for w in weights], LEARNING_RATE), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss(*data, *weights)).backward()
        optimizer.step()
        curve.append(value.item())
    return curve


def train_in_jax(steps: int = STEPS) -> list[float]:
    data, weights = jax.tree.map(jnp.asarray, problem())

    @jax.jit
    def step(weights: list[Any]) -> tuple[Any, list[Any]]:
        value, grads = jax.value_and_grad(lambda weights: loss(*data, *weights))(weights)
        return value, jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, grads)

    curve = []
    for _ in range(steps):
        value, weights = step(weights)
        curve.append(float(value))
    return curve


if __name__ == "__main__":
    for name, curve in (("torch", train_in_torch()), ("JAX", train_in_jax())):
        print(f"{name:6} loss {curve[0]:.4f} -> {curve[-1]:.4f}")
