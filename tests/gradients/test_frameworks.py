"""Derived gradients, scalars and vmap under each framework's transforms."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gradients import catalogue
from gradients.catalogue import each, random
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils import checkpoint
from transforms import zoo
from tvm import te

import dlhub
from dlhub._transforms.traced_call import TracedCall
from support.kernels import script

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
matmul = catalogue.kernel("matmul")


@dlhub.kernel(signature="x: T[*s], rate: float32")
def wave(x, rate):
    return te.compute(x.shape, lambda *i: te.sin(x(*i) * rate))


@dlhub.kernel
def shift(x, by):
    return te.compute(x.shape, lambda *i: x(*i) + by * by)


@dlhub.kernel(signature="x: T[n], by: T[]")
def times(x, by):
    return te.compute(x.shape, lambda i: x[i] * by())


segment_sum = dlhub.kernel(
    script("""
@T.prim_func(s_tir=True)
def segment_sum(x_handle: T.handle, ids_handle: T.handle, y_handle: T.handle):
    n, m = T.int64(), T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    ids = T.match_buffer(ids_handle, (n,), "int32")
    y = T.match_buffer(y_handle, (m,), "float32")
    for j in range(m):
        y[j] = T.float32(0)
    for i in range(n):
        y[ids[i]] = y[ids[i]] + x[i] * x[i]
""")
)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def no_loop(monkeypatch):
    """A loop would run the original kernel, where a batch runs the derived one."""
    run = TracedCall.run

    def checked(self, arrays):
        assert "vmap" in self.core.name
        return run(self, arrays)

    monkeypatch.setattr(TracedCall, "run", checked)


def leaf(*shape, seed=0):
    return random(*shape, seed=seed, dtype=torch.float32).requires_grad_()


def array(*shape, seed=0):
    return jnp.asarray(zoo.values(*shape, seed=seed))


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, theirs)


def test_jax_has_both_modes_to_the_second_order():
    with jax.enable_x64():
        inputs = tuple(array(*shape).astype("float64") for shape in [(2, 3), (3, 2)])
        check_grads(jax.jit(lambda a, b: matmul(a * a, b)), inputs, order=2)


@both_ways
def test_jax_transforms_compose(wrap):
    def results(f):
        def loss(x):
            return f(x, 2.0).sum()

        def scanned(xs):
            return jax.lax.scan(lambda c, x: (jax.checkpoint(f)(c + x, 2.0), None), xs[0], xs)[0]

        def everything(xs):
            return (
                jax.hessian(loss)(xs[0]),
                jax.jacrev(jax.jacfwd(loss))(xs[0]),
                jax.vmap(jax.grad(loss))(xs),
                jax.grad(lambda xs: jax.vmap(loss)(xs).sum())(xs),
                jax.jacfwd(scanned)(xs),
                jax.jacrev(scanned)(xs),
                jax.linearize(loss, xs[0])[1](xs[1]),
            )

        return wrap(everything)(array(2, 3))

    assert_same(results(wave), results(lambda x, rate: jnp.sin(x * rate)))


def test_jax_shard_map():
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))

    def derivatives(f):
        sharded = jax.shard_map(f, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
        inputs = array(8, 3), array(3, 2, seed=1)
        loss = jax.grad(lambda a, b: jnp.sin(sharded(a, b)).sum(), (0, 1))
        return jax.jit(lambda *ab: (loss(*ab), jax.jvp(sharded, ab, ab)))(*inputs)

    assert_same(derivatives(matmul), derivatives(jnp.matmul))


def test_jax_keeps_only_what_the_gradient_reads():
    _, pull = jax.vjp(lambda a: matmul(a, array(4, 5)), array(3, 4))
    assert [each.shape for each in jax.tree.leaves(pull)] == [(4, 5)]


def test_torch_compile_takes_a_generic_kernel_with_dynamic_sizes():
    backend, norm = CompileCounterWithBackend("aot_eager"), catalogue.kernel("rms norm")
    compiled = torch.compile(lambda x, w: norm(x, w), backend=backend, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 4), (5, 6, 7)]:
        inputs = tuple(random(*each).requires_grad_() for each in (shape, shape[-1:]))
        catalogue.assert_same_derivatives(compiled, norm, inputs, forward=False)
    assert backend.frame_count == 1


@both_ways
def test_a_scalar_may_be_a_jax_tracer(wrap):
    x = array(3)
    assert_same(wrap(wave)(x, 0.1), jnp.sin(x * 0.1))
    assert_same(wrap(wave)(x, 2), jnp.sin(x * 2))
    assert_same(wrap(jax.grad(lambda by: shift(x, by).sum()))(0.5), 3.0)
    assert_same(wrap(jax.hessian(lambda by: shift(x, by).sum()))(0.5), 6.0)
    assert_same(wrap(jax.vmap(wave, (None, 0)))(x, x), jnp.sin(x * x[:, None]))
    assert_same(wrap(zoo.mixed())(x, 0.5, jnp.arange(3))[0], 0.5 * x * jnp.arange(3))
    with pytest.raises(dlhub.ArgumentError, match=r"rate must be a scalar.*float32\[3\]"):
        wrap(wave)(x, x) if wrap is jax.jit else jax.jit(wave)(x, x)


def test_a_scalar_may_be_a_tensor_that_requires_grad():
    inputs = leaf(3), random().requires_grad_()
    catalogue.assert_same_derivatives(wave, lambda x, rate: (x * rate).sin(), inputs)
    inputs = leaf(3), leaf()
    catalogue.assert_same_derivatives(shift, lambda x, by: x + by * by, inputs)


@pytest.mark.parametrize(
    ("kernel", "twin"), [(shift, lambda x, by: x + by * by), (times, torch.mul)]
)
def test_a_changing_float_compiles_at_most_twice(kernel, twin):
    backend, x = CompileCounterWithBackend("aot_eager"), leaf(3)
    compiled = torch.compile(lambda x, by: kernel(x, by), backend=backend, fullgraph=True)
    for step in range(12):
        by = 0.9**step * 3
        ours, theirs = compiled(x, by), twin(x, by)
        assert_close(
            (ours, torch.autograd.grad(ours.sum(), x)),
            (theirs, torch.autograd.grad(theirs.sum(), x)),
        )
    assert backend.frame_count <= 2


def test_a_0d_array_takes_a_number():
    x = leaf(3)
    assert times(np.ones(2), 0.1).tolist() == [0.1, 0.1]
    assert times.specialize(x, 1.0)(x.detach(), 2).tolist() == (2 * x).tolist()
    assert torch.autograd.grad(times(x, 0.5).sum(), x)[0].tolist() == [0.5] * 3
    assert jax.jit(jax.grad(lambda x: times(x, 0.5).sum()))(array(2)).tolist() == [0.5] * 2
    with pytest.raises(dlhub.ArgumentError, match="by must be a scalar of type int32, got float"):
        times(np.ones(2, np.int32), 0.5)


def test_an_output_whose_size_no_input_fixes():
    x, ids, weights = leaf(4), torch.tensor([2, 0, 2, 1], dtype=torch.int32), torch.arange(3.0)
    expected = (2 * x * weights[ids]).detach()
    compiled = torch.compile(segment_sum, backend="aot_eager", fullgraph=True)
    for function in (segment_sum, compiled):
        y = function(x, ids, out=(given := torch.empty(3)))
        assert_close(torch.autograd.grad(given @ weights + y @ weights, x)[0], 2 * expected)
    rows = torch.vmap(lambda x: segment_sum(x, ids, out=x.new_zeros(3)))(torch.stack([x, x]))
    assert_close(rows[1], y)

    def loss(x):
        return segment_sum(x, ids.numpy(), out=jnp.zeros(3)) @ weights.numpy()

    values = jnp.asarray(x.detach().numpy())
    assert_same((loss(values), jax.jit(jax.grad(loss))(values)), ((y @ weights).item(), expected))
    with pytest.raises(dlhub.ArgumentError, match=r"y is overwritten.*Pass a new one"):
        segment_sum(x, ids, out=x[:3] * 1)


@pytest.mark.usefixtures("no_loop")
def test_vmap_is_one_call():
    a, b = random(5, 2, 3, 4), random(4, 6, 5, seed=1)
    ours, theirs = (torch.vmap(torch.vmap(f, (0, None)), (0, 2)) for f in (matmul, torch.matmul))
    catalogue.assert_same_derivatives(ours, theirs, (a.requires_grad_(), b.requires_grad_()))
    assert torch.vmap(matmul, (0, None))(a[0, :0], b[..., 0]).shape == (0, 3, 6)
    xs, y = array(3, 4), array(4)
    assert_same(jax.vmap(zoo.scale_in_place(), (0, None))(xs, y), y * xs[:, ::-1])


def test_an_eager_jax_vmap_compiles_nothing_again(caplog):
    xs = array(3, 4)
    jax.vmap(wave, (0, None))(xs, 2.0)
    with jax.log_compiles():
        assert_same(jax.vmap(wave, (0, None))(xs, 2.0), np.sin(2 * np.asarray(xs)))
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_vmap_names_a_mismatch_for_one_example():
    with pytest.raises(dlhub.ArgumentError, match=r"y must be float32\[n=4\], got float32\[3\]"):
        torch.vmap(zoo.add())(torch.ones(2, 4), torch.ones(2, 3))


def test_a_rule_wins_under_vmap_even_if_it_reads_a_value():
    kernel, xs, y = dlhub.kernel(zoo.add()), leaf(3, 2), leaf(2)
    kernel.defvjp(lambda xy, _, grads: (grads[0] * xy[0][0].item(), 2 * grads[0]))
    torch.vmap(kernel, (0, None))(xs, y).sum().backward()
    assert_close((xs.grad, y.grad), (xs[:, :1].expand(3, 2), torch.full((2,), 6.0)))


@pytest.mark.parametrize("kernel", [zoo.product, lambda: lambda x, y: times(x * y, 1.0)])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_output_may_be_changed_in_place(kernel, compiled):
    product = kernel()

    def residual(x):
        y = product(x, x)
        y += x
        return y

    function = (
        torch.compile(residual, backend="aot_eager", fullgraph=True) if compiled else residual
    )
    for x in (leaf(3), leaf(3)):
        function(x).sum().backward()
        assert_close(x.grad, 2 * x + 1)


def test_a_rule_that_reads_a_changed_output_raises():
    both, x = dlhub.kernel(lambda x: (each(te.exp)(x), x + x)), leaf(3)
    both.defvjp(lambda inputs, outputs, grads: grads[0] * outputs[0] + 2 * grads[1])
    first, second = both(x)
    (first + second.mul_(2)).sum().backward()
    assert_close(x.grad, x.exp() + 4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        both(x)[0].mul_(2).sum().backward()


def test_inductor_updates_the_clone_of_a_slice():
    axpy = zoo.axpy()

    def function(x):
        y = x[3:].clone()
        axpy(2.0, torch.ones(3), y)
        return y

    x = torch.arange(6.0)
    assert torch.compile(function, fullgraph=True)(x).tolist() == [5, 6, 7]
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "make", [zoo.product, zoo.stranger, lambda: dlhub.kernel(zoo.product_function())]
)
def test_torchs_rarer_ways_to_a_gradient(make):
    product, x = make(), leaf(3)
    for policy in (
        checkpoint.CheckpointPolicy.MUST_SAVE,
        checkpoint.CheckpointPolicy.PREFER_RECOMPUTE,
    ):

        def contexts(policy=policy):
            return checkpoint.create_selective_checkpoint_contexts(lambda *args, **named: policy)

        y = checkpoint.checkpoint(
            lambda x: product(x, x).sin(), x, use_reentrant=False, context_fn=contexts
        )
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x * (x * x).cos())
    sparse = torch.tensor([0.0, 1, 0]).to_sparse()
    assert_close(torch.autograd.grad(product(x, x), x, sparse)[0], 2 * x * sparse.to_dense())
    found = torch.autograd.functional.jacobian(lambda x: product(x, x), x, vectorize=True)
    assert_close(found, torch.diag(2 * x))
    found = torch.autograd.functional.hessian(lambda x: product(x, x).sum(), x, vectorize=True)
    assert_close(found, 2 * torch.eye(3))


@pytest.mark.parametrize("has_rule", [False, True])
@pytest.mark.parametrize("source", [zoo.product_function, lambda: lambda x, y: x * y])
def test_a_jitted_kernel_is_freed(source, has_rule):
    def used():
        kernel = dlhub.kernel(source())
        if has_rule:
            kernel.defvjp(lambda xy, _, grads: (kernel(grads[0], xy[1]), kernel(grads[0], xy[0])))
        compiled, x = jax.jit(kernel), array(2)
        assert_same(jax.grad(lambda x: compiled(x, x).sum())(x), 2 * x)
        return weakref.ref(kernel), weakref.ref(kernel.specialize(x, x)._core.program)

    alive = used()
    for _ in range(3):
        jax.jit(jnp.sin)(array(2)).block_until_ready()  # JAX frees on a later call
        gc.collect()
    assert [each() for each in alive] == [None, None]
