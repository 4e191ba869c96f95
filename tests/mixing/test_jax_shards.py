"""Kernels on sharded JAX arrays. The oracle is JAX itself, on one device."""

import contextlib
import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gradients import catalogue
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from transforms import zoo
from tvm import te, topi

import dlhub
from support.processes import run_python

WAYS = ["eager", "auto", "explicit"]


def mesh_for(way, shape=(4,)):
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape))


def placed(mesh, arrays, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def run(way, mesh, function, arrays):
    """The function's result, and the collectives in its compiled program."""
    with jax.set_mesh(mesh) if way == "explicit" else contextlib.nullcontext():
        if way == "eager":
            return function(*arrays), None
        compiled = jax.jit(function).lower(*arrays).compile()
        gc.collect()  # the executable alone must keep its kernels
        found = re.findall(r" (all-\w+|all-to-all|collective-permute)\(", compiled.as_text())
        return compiled(*arrays), set(found)


def with_gradients(function):
    """Its result, and the gradients of its float inputs for a cotangent that is sharded like it."""

    def both(*arrays):
        result, pull = jax.vjp(function, *arrays)
        return result, [g for g in pull(jnp.cos(result)) if g.dtype != jax.dtypes.float0]

    return both


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=2e-5), ours, theirs)


def is_sharded_as(array, mesh, spec):
    return array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


double = dlhub.kernel(lambda x: x * 2)
column_means = dlhub.kernel(lambda x: topi.sum(x * x, 0) / x.shape[0])
matmul = dlhub.kernel(catalogue.matmul)
rms_norm = dlhub.kernel(catalogue.rms_norm)
gather = dlhub.kernel(catalogue.gather)


def jax_rms_norm(x, w):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w


IDS = np.int32([0, 5, 5, 2, 1, 5, 0, 3])
# A kernel, its twin, the inputs with their shardings, the result's, and whether there are sums.
STAYING = {
    # The variant for a square array has one size for both axes, and a shard isn't square.
    "square": (double, lambda x: x * 2, [((8, 8), P("a"))], P("a"), False),
    "rows": (rms_norm, jax_rms_norm, [((8, 6), P("a")), ((6,), P())], P("a"), True),
    "mean": (column_means, lambda x: (x * x).mean(0), [((8, 6), P("a"))], P(), True),
    "contraction": (matmul, jnp.matmul, [((6, 8), P(None, "a")), ((8, 5), P("a"))], P(), True),
    "lookup": (gather, lambda table, i: table[i], [((6, 3), P()), (IDS, P("a"))], P("a"), True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", STAYING)
def test_shards_stay_where_they_are_gradients_included(way, case):
    kernel, twin, inputs, spec, has_sums = STAYING[case]
    values = [a if a is IDS else zoo.values(*a, seed=i) for i, (a, _) in enumerate(inputs)]
    mesh, specs = mesh_for(way), [spec for _, spec in inputs]
    arrays = placed(mesh, values, specs)
    with dlhub.profile() as copies:
        (result, grads), collectives = run(way, mesh, with_gradients(kernel), arrays)
    assert_same((result, grads), with_gradients(twin)(*map(jnp.asarray, values)))
    assert is_sharded_as(result, mesh, spec)
    assert all(is_sharded_as(g, mesh, s) for g, s in zip(grads, specs, strict=False))
    assert not copies.copies
    assert collectives in (None, {"all-reduce"} if has_sums else set())


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


ALONG_ROWS = {
    "softmax": softmax,
    "argmax": lambda x: x.argmax(-1),
    "cumsum": lambda x: np.cumsum(x, -1),
    "centred by the count of rows": lambda x: x.max(-1) / x.shape[0],
}


@pytest.mark.parametrize("case", ALONG_ROWS)
def test_a_numpy_function_of_rows_keeps_them_sharded_and_gathers_columns(case):
    kernel, mesh, values = dlhub.jit(ALONG_ROWS[case]), mesh_for("auto"), zoo.values(8, 12)
    for spec, expected in [(P("a"), set()), (P(None, "a"), {"all-gather"})]:
        result, collectives = run("auto", mesh, kernel, placed(mesh, [values], [spec]))
        assert_same(result, ALONG_ROWS[case](values))
        assert collectives == expected


def test_a_shard_and_a_batch_keep_the_kernels_checks_of_sizes():
    largest, mesh = dlhub.jit(lambda x: x.max(-1) / x.shape[0]), mesh_for("eager")
    assert "scan" not in str(jax.make_jaxpr(jax.vmap(largest))(jnp.ones((2, 4, 3))))
    with pytest.raises(dlhub.ArgumentError, match="is refused"):
        largest(*placed(mesh, [np.ones((8, 0), "float32")], [P("a")]))
    with pytest.raises(dlhub.ArgumentError, match="is refused"):
        jax.vmap(largest)(jnp.ones((2, 4, 0)))


@pytest.mark.parametrize("way", WAYS)
def test_two_mesh_axes_and_an_operand_that_is_sharded_another_way(way):
    mesh, values = mesh_for(way, (2, 2)), [zoo.values(12, 4), zoo.values(4, 6, seed=1)]
    for specs, expected in [
        ([P("a"), P(None, "b")], P("a", "b")),
        ([P(("b", "a")), P()], P(("b", "a"))),
        ([P("a"), P("a", "b")], P("a", "b")),
    ]:
        found, _ = run(way, mesh, with_gradients(matmul), placed(mesh, values, specs))
        assert_same(found, with_gradients(jnp.matmul)(*values))
        assert is_sharded_as(found[0], mesh, expected)


def positions(x):
    return te.compute(x.shape, lambda i, j: x[i, j] + i)


def scaled_total(x):
    return topi.sum(x, 0) * x.shape[1] + 1


GATHERED = {
    "softmax": (lambda x: topi.nn.softmax(x, 0), lambda x: jax.nn.softmax(x, 0)),
    "maximum": (lambda x: topi.max(x, 0), lambda x: x.max(0)),
    "positions": (positions, lambda x: x + np.arange(8)[:, None]),
    "pairs": (lambda x: catalogue.matmul(x, topi.transpose(x)), lambda x: x @ x.T),
    "after a sum": (scaled_total, lambda x: x.sum(0) * 4 + 1),
}


@functools.cache
def gathering(case):
    return dlhub.kernel(GATHERED[case][0])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", GATHERED)
def test_an_axis_that_the_kernel_reads_across_is_gathered(way, case):
    kernel, mesh, values = gathering(case), mesh_for(way), zoo.values(8, 4)
    (x,) = placed(mesh, [values], [P("a")])
    result, _ = run(way, mesh, lambda x: kernel(x) + x.sum(), [x])
    assert_same(result, GATHERED[case][1](values) + values.sum())
    assert kernel.explain(x).steps[0].reason == (
        "it is gathered along axis 0, since the kernel reads across that axis"
    )


def test_a_sum_is_not_scaled_term_by_term():
    kernel, mesh = dlhub.kernel(lambda x, by: topi.sum(x, 0) / by), mesh_for("eager")
    arrays = placed(mesh, [np.float32([[3], [-1], [0], [0]]), np.float32([0])], [P("a"), P()])
    assert kernel(*arrays).tolist() == [np.inf]


@pytest.mark.parametrize("way", WAYS)
def test_a_kernel_with_no_source_and_a_bridge_gather_and_their_results_combine(way):
    mesh, values = mesh_for(way), zoo.values(8)
    (x,), sine = placed(mesh, [values], [P("a")]), dlhub.bridge(torch.sin, "torch")

    def function(x):
        return x + zoo.compiled_add()(x, x) + sine(x) + jax.grad(lambda x: sine(x).sum())(x)

    assert_same(run(way, mesh, function, [x])[0], 3 * values + np.sin(values) + np.cos(values))
    assert "dlhub doesn't have the kernel's source" in repr(zoo.compiled_add().explain(x, x))


def test_explain_tells_what_stays_and_what_is_summed():
    (x,) = placed(mesh_for("eager"), [zoo.values(8, 6)], [P("a")])
    assert not double.explain(x).copies
    assert [step.reason for step in column_means.explain(x).steps] == [
        "each device has its own shard",
        "it is summed over the shards",
    ]
    assert_same(double(x, copy=False), 2 * x)
    with pytest.raises(dlhub.ExchangeError, match="copy=False"):
        gathering("maximum")(x, copy=False)
    assert_same(double(x, to="numpy"), 2 * x)


def test_shards_that_the_mesh_cannot_describe_or_that_are_uneven():
    mesh, values = mesh_for("auto"), zoo.values(8, 3)

    def function(kernel, x):
        uneven = jax.lax.with_sharding_constraint(x[:6], NamedSharding(mesh, P("a")))
        return kernel(x.reshape(2, 4, 3)), kernel(uneven)

    found, _ = run(
        "auto", mesh, functools.partial(function, column_means), placed(mesh, [values], [P("a")])
    )
    assert_same(found, ((values.reshape(2, 4, 3) ** 2).mean(0), (values[:6] ** 2).mean(0)))


@pytest.mark.parametrize("way", WAYS)
def test_vmap_forward_mode_a_rule_and_a_traced_scalar(way):
    def results(rms_norm, product):
        def function(x, w, eps):
            mapped = jax.vmap(lambda row: rms_norm(row, w, eps))(x)
            tangent = jax.jvp(lambda x: rms_norm(x, w, 1e-5), [x], [x * x])[1]
            return mapped, tangent, jax.grad(lambda v: product(v, v).sum())(x[:, 0])

        return function

    mesh, values = mesh_for(way), [zoo.values(8, 6), zoo.values(6, seed=1), np.float32(1e-5)]
    arrays = placed(mesh, values, [P("a"), P(), P()])
    found, collectives = run(way, mesh, results(rms_norm, zoo.product()), arrays)
    assert_same(found, results(lambda x, w, eps: jax_rms_norm(x, w), jnp.multiply)(*values))
    assert not collectives


def test_a_tangent_alone_stays_sharded():
    mesh = mesh_for("auto")
    arrays = placed(mesh, [zoo.values(8, 8)], [P("a")])
    found, collectives = run("auto", mesh, lambda x: jax.jvp(double, [x], [x])[1], arrays)
    assert_same(found, 2 * arrays[0])
    assert not collectives


def test_a_deleted_array_is_refused_by_name():
    (x,) = placed(mesh_for("eager"), [zoo.values(8)], [P("a")])
    x.delete()
    with pytest.raises(dlhub.ExchangeError, match="x is a JAX array that was deleted"):
        zoo.add()(x, x)


def test_without_private_interfaces_xla_gathers():
    source = """
        import jax, numpy as np, dlhub
        mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
        x = jax.device_put(np.float32(range(4)), jax.NamedSharding(mesh, jax.P("a")))
        print(jax.jit(dlhub.kernel(lambda x: x * 2))(x).tolist())
    """
    assert run_python(source, DLHUB_NO_PRIVATE_APIS="1") == "[0.0, 2.0, 4.0, 6.0]"


def test_a_modules_buffers_are_not_updated_once_for_each_device():
    mesh, module = jax.sharding.Mesh(jax.devices()[:2], ("d",)), torch.nn.BatchNorm1d(2)
    values = np.arange(8, dtype=np.float32).reshape(4, 2)
    x = jax.device_put(values, jax.NamedSharding(mesh, jax.P("d")))
    with pytest.raises(dlhub.ArgumentError, match=r"each device.*dlhub.jax_function"):
        jax.jit(dlhub.bridge(module, "torch"))(x)
    apply, *weights = dlhub.jax_function(module)
    _, state = jax.jit(apply)(*jax.device_put(weights, jax.NamedSharding(mesh, jax.P())), x)
    assert (state["num_batches_tracked"], module.num_batches_tracked) == (1, 0)
    np.testing.assert_allclose(state["running_mean"], 0.1 * values.mean(0), rtol=1e-6)
