"""Whole models, and loaded kernels, inside compiled functions."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from transforms import zoo

import dlhub


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2).requires_grad_(False)

    def forward(self, x):
        return {"y": self.linear(x).relu(), "same": x}


@pytest.fixture(scope="module")
def network():
    return Network()


@pytest.fixture(scope="module")
def model(network):
    sizes = ({0: torch.export.Dim("batch")},)
    return dlhub.model(torch.export.export(network, (torch.ones(4, 3),), dynamic_shapes=sizes))


def test_a_model_under_jit_and_vmap(network, model):
    xs = zoo.values(2, 5, 3)
    expected = {key: value.numpy() for key, value in network(torch.tensor(xs)).items()}
    results = jax.jit(jax.vmap(model))(xs)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), results, expected)
    with pytest.raises(dlhub.Error, match="model, which has no gradient"):
        jax.grad(lambda x: model(x)["y"].sum())(xs[0])


def test_a_model_under_torch_compile(network, model):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (4, 7):
        x = torch.tensor(zoo.values(batch, 3))
        assert_close(compiled(x), network(x))
    for function in (model, compiled):
        y = function(x.clone().requires_grad_())["y"]
        with pytest.raises(dlhub.Error, match="model, which has no gradient"):
            y.sum().backward()


def test_a_model_with_one_result():
    model = dlhub.model(torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),)))
    x = zoo.values(2, 3)
    assert_allclose(jax.jit(model)(x), np.maximum(x, 0))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_allclose(compiled(torch.tensor(x)), np.maximum(x, 0))


def test_a_result_too_large_to_index_is_refused_by_name():
    class Outer(torch.nn.Module):
        def forward(self, x):
            return x[:, None] * x

    sizes = ({0: torch.export.Dim("n")},)
    model = dlhub.model(torch.export.export(Outer(), (torch.ones(4),), dynamic_shapes=sizes))
    with pytest.raises(dlhub.ArgumentError, match=r"result0 must span fewer than 2\*\*63"):
        jax.jit(model).lower(jax.ShapeDtypeStruct((2**32,), np.float32))


def test_a_loaded_kernel_takes_a_rule_in_both_frameworks(tmp_path):
    dlhub.save(tmp_path / "kernels.so", {"product": dlhub.kernel(zoo.product_function())})
    product = dlhub.load(tmp_path / "kernels.so").product
    product.defvjp(lambda xy, _, grads: (product(grads[0], xy[1]), product(grads[0], xy[0])))
    x = zoo.values(4)
    assert_allclose(jax.jit(jax.grad(lambda x: product(x, x).sum()))(x), 2 * x)
    compiled = torch.compile(lambda x: product(x, x).sum(), backend="aot_eager", fullgraph=True)
    leaf = torch.tensor(x, requires_grad=True)
    compiled(leaf).backward()
    assert_allclose(leaf.grad, 2 * x)


def test_jax_int32_is_widened_for_an_int64_input():
    class Scaled(torch.nn.Module):
        def forward(self, ids):
            return (ids * 2**20).float()

    model = dlhub.model(torch.export.export(Scaled(), (torch.ones(2, 2, dtype=torch.long),)))
    ids = jax.numpy.array([[-1, 0], [2**30, -(2**31)]])
    for function in (model, jax.jit(model), lambda x: jax.jit(jax.vmap(model))(x[None])[0]):
        assert_allclose(function(ids), np.float64(ids) * 2**20)
    (step,) = model.explain(ids).steps
    assert (step.copies, step.bytes_copied) == (True, 32)
    assert "widened to int64" in step.reason
    with pytest.raises(dlhub.ExchangeError, match="copy=False: it is widened"):
        model(ids, copy=False)
    with pytest.raises(dlhub.ArgumentError, match="cast it to int64"):
        model(np.asarray(ids))
    with jax.enable_x64(), pytest.raises(dlhub.ArgumentError, match="cast it to int64"):
        model(ids)
