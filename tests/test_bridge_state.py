"""A bridged function with state of its own, under the other framework's transforms.

The oracle is a twin of the module that torch alone runs.
"""

import copy
import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.testing import assert_close
from transforms import zoo

import dlhub

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
# JAX has two ways to run a compiled function, and each has its own class of error.
REFUSED = (dlhub.ArgumentError, jax.errors.JaxRuntimeError, ValueError)


def batch(seed=0):
    return np.random.default_rng(seed).standard_normal((8, 4)).astype(np.float32)


class Average(nn.Module):
    """Keeps a running mean of its inputs, in one of the ways that people write that."""

    def __init__(self, update):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.update = update

    def forward(self, x):
        self.update(self, 0.9 * self.mean + 0.1 * x.detach().mean(0))
        return x * x


class Queue(nn.Module):
    """Reads what it has stored, and then stores a row at a place that moves."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.ones(5, 4))
        self.register_buffer("next", torch.tensor(0))

    def forward(self, x):
        y = x @ self.rows.clone().T
        self.rows[int(self.next)] = x.detach()[0]
        self.next += 1
        return y


def normalised():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))


MODULES = {
    "batch norm": normalised,
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(0, (2, 4)), nn.InstanceNorm1d(4, track_running_stats=True), nn.Softplus()
    ),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "queue": Queue,
    "in place": lambda: Average(lambda self, new: self.mean.copy_(new)),
    "through data": lambda: Average(lambda self, new: self.mean.data.copy_(new)),
    "new data": lambda: Average(lambda self, new: setattr(self.mean, "data", new)),
    "new buffer": lambda: Average(lambda self, new: setattr(self, "mean", new)),
}


def gradient_in_torch(function, x):
    x = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(x).sin().sum(), x)[0]


def gradient_in_jax(function):
    bridged = dlhub.bridge(function, "torch")
    return jax.grad(lambda x: jnp.sin(bridged(x)).sum())


def assert_same_steps(step, module, twin, seeds=range(3)):
    for seed in seeds:
        torch.manual_seed(seed)
        found = np.asarray(step(jnp.asarray(batch(seed))))
        torch.manual_seed(seed)
        assert_allclose(found, gradient_in_torch(twin, batch(seed)), rtol=1e-4, atol=1e-5)
        assert_close(module.state_dict(), twin.state_dict())


@both_ways
@pytest.mark.parametrize("kind", MODULES)
def test_a_closure_over_a_module_has_torchs_gradients_and_buffers(wrap, kind):
    module = MODULES[kind]()
    twin = copy.deepcopy(module)
    assert_same_steps(wrap(gradient_in_jax(lambda x: module(x))), module, twin)


@both_ways
def test_functional_call_counts_each_batch_once(wrap):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    twin = copy.deepcopy(module)
    apply = dlhub.bridge(functools.partial(torch.func.functional_call, module), "torch")
    weights = dlhub.convert(dict(module.named_parameters()), "jax", copy=True)
    step = wrap(jax.grad(lambda weights, x: jnp.sin(apply(weights, x)).sum()))
    for seed in range(4):
        found = jax.block_until_ready(step(weights, jnp.asarray(batch(seed))))
        twin.zero_grad()
        twin(torch.tensor(batch(seed))).sin().sum().backward()
        assert_allclose(found["1.weight"], twin[1].weight.grad, rtol=1e-4)
    assert_close(module.state_dict(), twin.state_dict())


@both_ways
def test_a_module_that_is_called_twice_in_a_step(wrap):
    module = nn.Sequential(Queue(), nn.Linear(5, 4), nn.BatchNorm1d(4))
    twin, bridged = copy.deepcopy(module), dlhub.bridge(module, "torch")
    step = wrap(jax.grad(lambda x: jnp.sin(bridged(bridged(x))).sum()))
    expected = gradient_in_torch(lambda x: twin(twin(x)), batch())
    assert_allclose(step(jnp.asarray(batch())), expected, rtol=1e-3, atol=1e-5)
    assert_close(module.state_dict(), twin.state_dict())


def test_a_module_that_starts_training_after_it_was_traced():
    module = normalised().eval()
    twin, step = copy.deepcopy(module), jax.jit(gradient_in_jax(lambda x: module(x)))
    assert_same_steps(step, module, twin, [0])
    assert_same_steps(step, module.train(), twin.train(), [1, 2])


@pytest.mark.slow
@both_ways
def test_a_compiled_module_counts_once_and_stays_compiled(wrap):
    module, runs = normalised(), []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    twin, compiled = copy.deepcopy(module), torch.compile(module, backend=backend, fullgraph=True)
    assert_same_steps(wrap(gradient_in_jax(lambda x: compiled(x))), module, twin)
    runs.clear()
    compiled(torch.ones(2, 4))
    assert runs == [1]


@pytest.mark.slow
def test_an_operator_that_compiles_itself_is_differentiated():
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    expected = gradient_in_torch(torch.sin if batch().sum() > 0 else torch.cos, batch())
    assert_allclose(gradient_in_jax(branching)(jnp.asarray(batch())), expected, atol=1e-6)


@both_ways
def test_kernels_and_bridges_run_inside_it(wrap):
    weight, count = torch.full((32,), 3.0), torch.zeros(1)
    tally = zoo.in_numpy(lambda total: np.add(total, 1, out=total) is None or None)

    def function(x):
        tally(count)
        return dlhub.bridge(jnp.sin, "jax")(zoo.product()(x.flatten(), weight))

    found = wrap(gradient_in_jax(function))(jnp.asarray(batch()))
    assert_allclose(found, gradient_in_torch(lambda x: (3 * x).sin(), batch()), atol=1e-5)
    assert count.item() == 1


CHANGES = {
    "a small step": (lambda layer: layer[0].weight.add_(1e-6), "was changed between"),
    "through data": (lambda layer: layer[0].weight.data.add_(1e-6), "was changed between"),
    "a new weight": (
        lambda layer: setattr(layer[0], "weight", nn.Parameter(torch.ones(4, 4))),
        "other results",
    ),
    "the mode": (lambda layer: layer.eval(), "other results"),
}


@both_ways
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_the_pullback_is_refused(wrap, change):
    layer, (apply, message) = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), CHANGES[change]
    y, pull = jax.vjp(wrap(dlhub.bridge(lambda x: layer(x), "torch")), jnp.asarray(batch()))
    jax.block_until_ready(pull(y))
    with torch.no_grad():
        apply(layer)
    with pytest.raises(REFUSED, match=message):
        jax.block_until_ready(pull(y))


def test_weights_may_change_between_steps():
    layer = nn.Linear(4, 4)
    step = jax.jit(gradient_in_jax(layer))
    for _ in range(2):
        assert_allclose(step(batch()), gradient_in_torch(layer, batch()), atol=1e-5)
        nn.init.normal_(layer.weight)


@both_ways
def test_numbers_that_cannot_be_drawn_again_are_refused(wrap):
    chance = random.Random(0)
    with pytest.raises(REFUSED, match="gave other results when it ran again"):
        jax.block_until_ready(wrap(gradient_in_jax(lambda x: x * chance.random()))(batch()))


def test_a_cache_that_the_first_run_fills_stays_whole():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(0))
            self.length = 0

        def forward(self, x):
            if self.length < x.shape[-1]:
                self.length, self.table = x.shape[-1], torch.arange(4.0)
            return x * self.table

    expected = gradient_in_torch(Cached(), batch())
    for wrap in (jax.jit, lambda f: f):
        assert_allclose(wrap(gradient_in_jax(Cached()))(batch()), expected, atol=1e-5)


@both_ways
def test_an_unused_result_gives_no_gradient(wrap):
    both = dlhub.bridge(lambda x: (2 * x, x.sqrt()), "torch")
    assert wrap(jax.grad(lambda x: both(x)[0]))(0.0) == 2


def test_a_jax_function_that_draws_anew_has_the_right_gradient_or_none():
    keys = map(jax.random.key, itertools.count())
    noisy = dlhub.bridge(lambda x: x * jax.random.normal(next(keys), x.shape), "jax")
    x = torch.ones(100, 64, requires_grad=True)
    y = noisy(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    with pytest.raises(dlhub.ArgumentError, match="gave other results when it ran again"):
        torch.autograd.grad(noisy(x).sum(), x, create_graph=True)
    with pytest.raises(dlhub.ArgumentError, match="gave other results when it ran again"):
        torch.func.grad(lambda x: noisy(x).sum())(x)


def test_a_function_that_jit_would_drop_is_refused():
    seen = []
    with pytest.raises(dlhub.ArgumentError, match="append returns no array"):
        jax.jit(dlhub.bridge(seen.append, "torch"))(jnp.ones(2))


@pytest.mark.parametrize(
    ("use", "count"),
    [
        (lambda f, x: (f(x), x)[1], 1),
        (lambda f, x: f(x) + f(x), 2),
        (lambda f, x: jax.lax.fori_loop(0, 3, lambda _, total: total + f(x), x), 3),
        (lambda f, x: jax.grad(lambda x: jnp.sin(jax.checkpoint(f)(x)).sum())(x), 1),
        (lambda f, x: jax.lax.cond(x[0, 0] > 9, f, jnp.sin, x), 0),
    ],
    ids=["unused", "repeated", "the same in each iteration", "checkpoint", "not taken"],
)
def test_jit_keeps_each_call_that_writes(use, count):
    def add_one(x, calls):
        calls += 1
        return x

    module, calls = nn.BatchNorm1d(4), np.zeros(1)
    counting = functools.partial(dlhub.bridge(add_one, "numpy"), calls=calls)
    jax.jit(functools.partial(use, dlhub.bridge(module, "torch")))(batch())
    jax.jit(functools.partial(use, lambda x: x + counting(jax.lax.stop_gradient(x))))(batch())
    jax.effects_barrier()
    assert (module.num_batches_tracked, calls[0]) == (count, count)


def replace_weight(layer):
    layer.weight = nn.Parameter(layer.weight + 1)


def swap_two_weights(layer):
    row = layer.weight.detach().numpy()[0]
    row[[3, 7]] = row[[7, 3]]


HIDDEN_CHANGES = {
    "replaced": replace_weight,
    "negated": lambda layer: layer.weight.data.neg_(),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight + 1),
    "two swapped": swap_two_weights,
}


@both_ways
@pytest.mark.parametrize("change", HIDDEN_CHANGES)
def test_a_changed_weight_is_found_where_the_results_agree(wrap, change):
    layer, x = nn.Linear(1021, 5, bias=False), jnp.zeros(1021)
    function = wrap(dlhub.bridge(layer, "torch"))
    for _ in range(2):  # the second time, the change came before the call too
        y, pull = jax.vjp(function, x)
        assert_allclose(pull(y + 1)[0], layer.weight.detach().sum(0), atol=1e-6)
        HIDDEN_CHANGES[change](layer)
        with pytest.raises(REFUSED, match="between the call and its gradient"):
            jax.block_until_ready(pull(y + 1))


def test_a_step_on_a_weight_that_replaced_the_traced_one_is_found():
    layer = nn.Linear(1, 1)
    function = jax.jit(dlhub.bridge(layer, "torch"))
    jax.block_until_ready(jax.vjp(function, jnp.zeros(1)))
    replace_weight(layer)
    y, pull = jax.block_until_ready(jax.vjp(function, jnp.zeros(1)))
    layer.weight.data += 1
    with pytest.raises(REFUSED, match="was changed between"):
        jax.block_until_ready(pull(y))


def test_a_call_on_constants_is_part_of_the_jitted_program():
    module, x = nn.BatchNorm1d(4), jnp.asarray(batch())
    twin, bridged = copy.deepcopy(module), dlhub.bridge(module, "torch")
    step = jax.jit(lambda scale: scale * bridged(x))
    for _ in range(3):
        assert_allclose(step(2.0), 2 * twin(torch.tensor(batch())).detach(), atol=1e-5)
        module.bias.data += 1
        twin.bias.data += 1
    assert_close(module.state_dict(), twin.state_dict())


def test_each_iteration_draws_its_own_numbers():
    dropout = dlhub.bridge(nn.Dropout(), "torch")
    loop = jax.jit(lambda x: jax.lax.scan(lambda *_: (None, dropout(x)), None, length=3)[1])
    torch.manual_seed(0)
    found = np.asarray(loop(batch()))
    torch.manual_seed(0)
    assert_allclose(found, [nn.Dropout()(torch.tensor(batch())) for _ in range(3)])


def scanned(function, x):
    return jax.lax.scan(lambda y, _: (jnp.sin(y * function(x)), None), x, length=3)[0].sum()


@pytest.mark.parametrize("module", [nn.BatchNorm1d(4), nn.Dropout()], ids=["writes", "draws"])
@pytest.mark.parametrize(
    "loss",
    [
        scanned,
        lambda f, x: scanned(jax.jit(f), x),
        lambda f, x: scanned(lambda _: f(jnp.ones((8, 4))), x),
        lambda f, x: jax.checkpoint(functools.partial(scanned, f))(x),
    ],
    ids=["plain", "jitted", "constant", "checkpoint"],
)
def test_an_effect_that_a_differentiated_scan_would_lose_is_refused(module, loss):
    with pytest.raises(dlhub.ArgumentError, match="same arguments in every iteration"):
        jax.grad(functools.partial(loss, dlhub.bridge(module, "torch")))(jnp.asarray(batch()))


def test_a_differentiated_scan_counts_each_batch_of_its_xs():
    module = normalised()
    twin, bridged = copy.deepcopy(module), dlhub.bridge(module, "torch")

    def loss(x):
        return jnp.sin(jax.lax.map(bridged, jnp.stack([x, x, x]))).sum()

    torch.manual_seed(0)
    found = np.asarray(jax.grad(loss)(jnp.asarray(batch())))
    torch.manual_seed(0)
    expected = gradient_in_torch(lambda x: torch.stack([twin(x) for _ in range(3)]), batch())
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    assert_close(module.state_dict(), twin.state_dict())


def test_a_pure_call_may_leave_a_differentiated_scan():
    found = jax.grad(functools.partial(scanned, dlhub.bridge(torch.tanh, "torch")))(batch())
    assert_allclose(found, jax.grad(functools.partial(scanned, jnp.tanh))(batch()), atol=1e-5)
