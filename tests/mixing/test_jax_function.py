"""`jax_function`: a torch module that trains in JAX as it does in torch."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.testing import assert_close

import dlhub

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)


def assert_same(arrays, tensors, **tolerance):
    tensors = dict(tensors)
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_allclose(arrays[name], tensor.detach(), err_msg=name, **tolerance)


def test_a_resnet_is_tuned_by_optax_under_jit_as_by_torch():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=3
    )
    model = transformers.ResNetForImageClassification(config).train()
    untouched = copy.deepcopy(model.state_dict())
    apply, params, state = dlhub.jax_function(model)
    sgd = optax.sgd(0.05, momentum=0.9)

    def loss_of(params, state, images, labels):
        output, state = apply(params, state, images, labels=labels)
        return output.loss, state

    @jax.jit
    def update(params, state, moments, *batch):
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(params, state, *batch)
        updates, moments = sgd.update(grads, moments)
        return optax.apply_updates(params, updates), state, moments, loss

    twin, moments = copy.deepcopy(model), sgd.init(params)
    optimizer = torch.optim.SGD(twin.parameters(), 0.05, momentum=0.9)
    for _ in range(4):
        images, labels = torch.randn(6, 3, 16, 16), torch.randint(3, (6,))
        params, state, moments, loss = update(
            params, state, moments, images.numpy(), labels.numpy()
        )
        optimizer.zero_grad()
        (expected := twin(images, labels=labels).loss).backward()
        optimizer.step()
        assert_allclose(loss, expected.item(), rtol=1e-5)
    assert_same(params, twin.named_parameters(), atol=1e-5)
    assert_same(state, twin.named_buffers(), atol=1e-5)
    assert_close(model.state_dict(), untouched, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.tensor(0, dtype=torch.int32))

    def forward(self, x):
        assert self.calls.dtype == torch.int32
        self.calls = self.calls + 1
        return self.second(self.first(x.relu_()))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class Custom(nn.Module):
    """A linear layer, with any `forward`, buffers and other attributes."""

    def __init__(self, forward, buffers=(), **attributes):
        super().__init__()
        self.layer, self.run = nn.Linear(4, 4), forward
        for name, tensor in dict(buffers).items():
            self.register_buffer(name, tensor)
        for name, make in attributes.items():
            setattr(self, name, make(self))

    def forward(self, x):
        return self.run(self, x)


def shared_layers():
    linear, norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
    return nn.Sequential(linear, norm, nn.Tanh(), linear, norm)


MODULES = {
    "tied, in place, with a new buffer": Tied,
    "recurrent": lambda: Recurrent(4, 3),
    "checkpointed": lambda: Checkpointed(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)),
    "a weight in a list": lambda: Custom(
        lambda self, x: x @ self.held[0] + self.layer.bias, held=lambda self: [self.layer.weight]
    ),
    "a bound method": lambda: Custom(
        lambda self, x: self.call(x), call=lambda self: self.layer.forward
    ),
    "shared layers": shared_layers,
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 3))),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
}


@both_ways
@pytest.mark.parametrize("kind", MODULES)
def test_values_gradients_and_state_are_torchs(wrap, kind):
    module = MODULES[kind]()
    module(torch.tensor(X))  # which leaves results with a history in some
    apply, params, state = dlhub.jax_function(module)

    def loss_of(params):
        y, new_state = apply(params, state, jnp.asarray(X))
        return jnp.sin(y).sum(), new_state

    (loss, state), grads = wrap(jax.value_and_grad(loss_of, has_aux=True))(params)
    (expected := module(torch.tensor(X)).sin().sum()).backward()
    assert_allclose(loss, expected.item(), rtol=1e-5)
    assert_same(grads, ((name, p.grad) for name, p in module.named_parameters()), atol=1e-5)
    assert_same(state, module.named_buffers(), atol=1e-6)


@both_ways
def test_the_key_alone_decides_what_is_drawn(wrap):
    apply, params, state = dlhub.jax_function(nn.Dropout(0.5))

    def loss_of(x, key):
        y, _ = apply(params, state, x, key=key)
        return y.sum(), y

    step, before = wrap(jax.grad(loss_of, has_aux=True)), torch.get_rng_state()
    gradient, y = step(jnp.ones(200), jax.random.key(0))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert_array_equal(gradient, y)
    assert set(y.tolist()) == {0, 2}
    assert_array_equal(step(jnp.ones(200), jax.random.PRNGKey(0))[1], y)
    assert (step(jnp.ones(200), jax.random.key(1))[1] != y).any()
    with pytest.raises(dlhub.ArgumentError, match=r"Dropout draws random numbers.*got no key"):
        step(jnp.ones(200), None)


def test_it_keeps_the_mode_and_ignores_what_becomes_of_the_module():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    apply, params, state = dlhub.jax_function(module)
    expected = module(torch.tensor(X)).detach()
    nn.init.zeros_(module.train()[0].weight)
    for function in (apply, pickle.loads(pickle.dumps(apply))):
        assert_allclose(function(params, state, X)[0], expected, atol=1e-6)
    assert module.training


def test_it_runs_under_vmap_scan_and_many_threads():
    apply, params, state = dlhub.jax_function(module := nn.BatchNorm1d(4))
    xs = jnp.stack([X, 2 * X, X + 1])
    last, ys = jax.lax.scan(lambda state, x: apply(params, state, x)[::-1], state, xs)
    assert_allclose(ys, [module(torch.tensor(np.asarray(x))).detach() for x in xs], atol=1e-6)
    assert_same(last, module.named_buffers(), atol=1e-6)
    assert_allclose(jax.vmap(lambda x: apply(params, state, x)[0])(xs), ys, atol=1e-6)

    def shifted(by):
        return apply(params | {"bias": jnp.full(4, by)}, state, X)[0].mean()

    with ThreadPoolExecutor(4) as threads:
        assert_allclose(list(threads.map(shifted, np.arange(40.0))), range(40), atol=1e-4)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_language_model_with_tied_weights_dropout_and_checkpoints():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9, n_positions=3)
    model, ids = transformers.GPT2LMHeadModel(config), np.arange(6).reshape(2, 3)

    def gradient():
        apply, params, state = dlhub.jax_function(model)
        inputs = {"labels": ids, "use_cache": False, "key": jax.random.key(0)}
        return jax.jit(jax.grad(lambda params: apply(params, state, ids, **inputs)[0].loss))(params)

    with_dropout = dlhub.convert(gradient(), "torch")
    model.gradient_checkpointing_enable()
    assert_same(gradient(), with_dropout, atol=1e-6)
    model.eval()(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    assert_same(gradient(), ((name, p.grad) for name, p in model.named_parameters()), atol=1e-5)


def test_no_attribute_carries_over_from_one_call_to_the_next():
    def forward(self, x):
        self.seen.append(x)
        if not hasattr(self, "doubled"):
            self.doubled = 2 * self.layer.bias
        return self.doubled + len(self.seen)

    apply, params, state = dlhub.jax_function(Custom(forward, seen=lambda _: []))
    for bias in (1.0, 2.0):
        y, _ = apply(params | {"layer.bias": jnp.full(4, bias)}, state, X)
        assert_array_equal(y, 2 * bias + 1)


def test_a_buffer_may_grow():
    def forward(self, x):
        self.rows = torch.cat([self.rows, x])
        return x

    apply, params, state = dlhub.jax_function(Custom(forward, {"rows": torch.zeros(0, 4)}))
    for _ in range(2):
        _, state = apply(params, state, X)
    assert_array_equal(state["rows"], np.concatenate([X, X]))


@both_ways
def test_any_frameworks_argument_is_copied_and_the_result_is_jaxs(wrap):
    apply, params, state = dlhub.jax_function(Custom(lambda self, x: x.mul_(2)))
    for x in (torch.ones(2), np.ones(2)):
        y = wrap(lambda x=x: apply(params, state, x)[0])()
        assert isinstance(y, jax.Array)
        assert (y.dtype, y.tolist(), x.tolist()) == (np.float32, [2, 2], [1, 1])


@both_ways
def test_a_sparse_gradient_and_an_integer_parameter(wrap):
    module = nn.Embedding(3, 1, sparse=True)
    module.order = nn.Parameter(torch.tensor([2, 2, 0]), requires_grad=False)
    module.register_forward_pre_hook(lambda self, args: self.order.gather(0, args[0]))
    apply, params, state = dlhub.jax_function(module)

    def total(weight):
        return apply(params | {"weight": weight}, state, jnp.arange(3))[0].sum()

    assert wrap(jax.grad(total))(params["weight"]).tolist() == [[1], [0], [2]]


def test_a_compiled_module_is_compiled_once():
    graphs, module = [], nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)
    apply, params, state = dlhub.jax_function(compiled)
    for _ in range(3):
        assert_allclose(apply(params, state, X)[0], module(torch.tensor(X)).detach(), atol=1e-6)
    assert len(graphs) == 1


@both_ways
def test_a_patched_forward_is_refused_and_leaves_the_module_as_it_was(wrap):
    module = nn.BatchNorm1d(4)
    module.forward = lambda x: nn.BatchNorm1d.forward(module, x)
    apply, params, state = dlhub.jax_function(module)
    for _ in range(2):
        with pytest.raises(dlhub.ArgumentError, match="through a closure"):
            wrap(apply)(params, state, X)
    assert (module.num_batches_tracked, module.running_mean.any()) == (0, False)


def patched():
    module = nn.Linear(4, 4)
    module.forward = lambda x: x @ module.weight
    return module


def changing(change, *buffers, **attributes):
    """A module that calls `change` on itself as it runs."""
    return lambda: Custom(lambda self, x: (change(self), x)[1], *buffers, **attributes)


def one(_):
    return torch.ones(1)


@both_ways
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: torch.sin, "module must be a torch.nn.Module.*dlhub.bridge"),
        (lambda: nn.LazyLinear(2), "weight has no shape yet"),
        (lambda: nn.Linear(4, 4).double(), r"\['weight'\] is float64.*x64"),
        (patched, "reaches weight through a closure"),
        (changing(print, lock=lambda _: threading.Lock()), "one that copy.deepcopy takes.*lock"),
        (changing(lambda m: m.view + 1, view=lambda m: m.layer.weight.T), "reads view, a view"),
        (changing(lambda m: m.total.add_(1), total=one), "updates total.*register_buffer"),
        (changing(lambda m: setattr(m, "total", m.total + 1), total=one), "updates total"),
        (changing(lambda m: m.layer.bias.data.clamp_(-9, 9)), "writes its parameter layer.bias"),
        (
            changing(lambda m: setattr(m.layer.bias, "data", torch.ones(4))),
            "writes its parameter layer.bias",
        ),
        (changing(lambda m: setattr(m, "n", None), {"n": torch.ones(1)}), "removes its buffer n"),
    ],
)
def test_a_module_that_is_no_pure_function_is_refused(wrap, module, message):
    def call():
        apply, params, state = dlhub.jax_function(module())
        wrap(apply)(params, state, X)

    with pytest.raises(dlhub.Error, match=message):
        call()


def test_a_write_to_a_parameter_is_refused():
    apply, params, state = dlhub.jax_function(nn.Embedding(3, 4, max_norm=1e-3))
    with pytest.raises(dlhub.ArgumentError, match="Embedding writes its parameter weight"):
        apply(params, state, jnp.arange(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda apply, p: apply(p, X), "state must be a dict, got ndarray"),
        (lambda apply, p: apply(p | {"bais": X}, {}, X), "has 'bais'.*Did you mean 'bias'"),
        (lambda apply, p: apply({"weight": p["weight"]}, {}, X), r"\['bias'\].*\(2,\), got None"),
        (lambda apply, p: apply(p | {"bias": X[0]}, {}, X), r"shape \(2,\), got \(4,\)"),
        (lambda apply, p: apply(p, {}, X, key=0), "key must be one PRNG key, got int.*by position"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    apply, params, _ = dlhub.jax_function(nn.Linear(4, 2))
    with pytest.raises(dlhub.ArgumentError, match=message):
        call(apply, params)
