"""Kernels under JAX's transforms."""

import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import jax_tvm_ffi
import numpy as np
import pytest
import torch
import tvm_ffi
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from transforms import zoo
from tvm import te

import dlhub
from support import kernels

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def array(*shape, seed=0):
    return jnp.asarray(zoo.values(*shape, seed=seed))


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-5), ours, theirs)


def test_a_jitted_call_is_a_custom_call_that_runs_no_python():
    x = array(4)
    compiled = jax.jit(zoo.add())
    assert "custom_call @dlhub" in compiled.lower(x, x).as_text()
    assert_array_equal(compiled(x, x), 2 * x)
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_globals["__name__"]))
    compiled(x, x).block_until_ready()
    sys.setprofile(None)
    assert not [name for name in called if name.startswith("dlhub")]


@both_ways
def test_gradients_match_jax(wrap):
    def gradients(matmul):
        return wrap(jax.grad(lambda a, b: jnp.sin(matmul(a, b.T)).sum(), (0, 1)))

    a, b = array(3, 4), array(5, 4, seed=1)
    assert_same(gradients(zoo.matmul())(a, b), gradients(jnp.matmul)(a, b))


def test_second_derivatives_in_float64():
    with jax.enable_x64():
        inputs = tuple(array(4, seed=seed).astype("float64") for seed in (0, 1))
        check_grads(jax.jit(zoo.product("float64")), inputs, order=2, modes=["rev"])


@both_ways
def test_vmap_scan_cond_and_checkpoint(wrap):
    def results(product):
        def scanned(xs, y):
            return jax.lax.scan(lambda carry, x: (product(carry, x), None), y, xs)[0].sum()

        def chosen(y):
            return jax.lax.cond(y[0] > 0, product, jnp.add, y, y).sum()

        def cube(x):
            return product(jax.checkpoint(product)(x, x), x).sum()

        def everything(xs, y):
            return (
                jax.vmap(product, in_axes=(1, None))(xs.T, y),
                jax.vmap(jax.grad(cube))(xs),
                jax.grad(lambda xs: jax.vmap(cube)(xs).sum())(xs),
                jax.jacrev(jax.jacrev(cube))(y),
                jax.grad(scanned, (0, 1))(xs, y),
                jax.grad(chosen)(jnp.abs(y)),
            )

        return wrap(everything)(array(3, 4), array(4, seed=1))

    assert_same(results(zoo.product()), results(jnp.multiply))


@both_ways
def test_shard_map_with_a_replicated_operand(wrap):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))

    def value_and_grads(matmul):
        sharded = jax.shard_map(matmul, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
        loss = jax.value_and_grad(lambda a, b: jnp.sin(sharded(a, b)).sum(), (0, 1))
        return wrap(loss)(array(8, 3), array(3, 2, seed=1))

    assert_same(value_and_grads(zoo.matmul()), value_and_grads(jnp.matmul))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_array_is_seen_whole(axis_type):
    mesh = jax.make_mesh((4,), ("i",), (axis_type,))
    x = jax.device_put(array(8), NamedSharding(mesh, P("i")))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(zoo.reverse())(x), np.asarray(x)[::-1])
        assert_same(jax.jit(jax.grad(lambda x: zoo.product()(x, x).sum()))(x), 2 * x)


@both_ways
def test_scalars_integers_and_several_outputs(wrap):
    def loss(x, k):
        y, sign = zoo.mixed()(x, 3, k)
        return y.sum(), sign

    x, k = array(4), jnp.arange(4)
    assert_same(wrap(jax.grad(loss, has_aux=True))(x, k), (3.0 * k, x > 0))
    assert_same(jax.jit(lambda x: zoo.head()(x, 3))(x), x[:3])


def test_text_absent_arrays_streams_and_wide_integers_reach_the_function():
    seen = []

    def body(x, mode, bias, count, flag, stream, y):
        seen.append((mode, bias, count, flag, stream.value))
        y[:] = x

    signature = "x: f32[n], mode: str, bias: f32[n] | None, count: u64, flag: bool, s: stream"
    kernel = zoo.in_numpy(body, f"{signature}, out y: f32[n]")
    jax.jit(lambda x: kernel(x, "a long mode", None, 2**64 - 1, True))(array(2)).block_until_ready()
    assert seen == [("a long mode", None, -1, True, None)]


@both_ways
def test_an_update_that_outputs_names_is_returned_and_differentiated(wrap):
    def results(scale):
        x, y = array(4), array(4, seed=1)
        loss = jax.grad(lambda x, y: jnp.sin(scale(x, y)).sum(), (0, 1))
        return wrap(loss)(x, y), wrap(scale)(x, y), wrap(lambda x: scale(*[x + 1] * 2))(x), x, y

    assert_same(results(zoo.scale_in_place()), results(lambda x, y: y * x[::-1]))


def test_what_the_kernel_leaves_unwritten_is_zero():
    def function(x):
        return zoo.first_only()(jnp.sin(x) + 2) + zoo.first_only()(jnp.cos(x) + 2)

    assert_array_equal(jax.jit(function)(jnp.zeros(1000)), [5] + [0] * 999)


def test_empty_arrays():
    assert jax.jit(zoo.add())(array(0), array(0)).shape == (0,)
    assert_array_equal(jax.jit(zoo.matmul())(array(2, 0), array(0, 3)), np.zeros((2, 3)))


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "bfloat16", "float8_e3m4", "complex64", "complex128"]
)
def test_every_dtype_arrives_as_itself(dtype):
    def body(x, y):
        assert x.dtype == y.dtype == dtype
        y[:] = x[::-1]

    values = (np.arange(6).reshape(3, 2) * (1 + 2j if "complex" in dtype else 1)).astype(dtype)
    with jax.enable_x64():
        result = jax.jit(zoo.in_numpy(body, "x: T[*s], out y: T[*s]"))(values)
    assert result.dtype == dtype
    assert np.asarray(result).tobytes() == values[::-1].tobytes()


def test_vector_lanes_are_a_trailing_axis():
    x = array(3, 4)
    assert_array_equal(jax.jit(dlhub.kernel(kernels.identity("float32x4", 1)))(x), x)


def test_one_complex_rule_serves_both_frameworks():
    kernel = zoo.in_numpy(lambda x, y: np.square(x, out=y), "x: c64[n], out y: c64[n]")
    kernel.defvjp(lambda inputs, outputs, grads: grads[0] * (2 * inputs[0]).conj())
    z = np.complex64([1 + 2j, 3 - 1j])
    ours, theirs = (jax.grad(lambda z, f=f: (f(z) * 3j).real.sum()) for f in (kernel, jnp.square))
    assert_same(jax.jit(ours)(z), theirs(z))
    t = torch.tensor(z, requires_grad=True)
    assert_same(*(torch.autograd.grad((f(t) * 3j).real.sum(), t) for f in (kernel, torch.square)))


def test_a_function_gets_the_alignment_that_it_asks_for():
    def body(x, y):
        assert x.data_ptr() % 4096 == y.data_ptr() % 4096 == 0
        dlhub.convert(y, "numpy", copy=False)[:] = 2 * np.from_dlpack(x)

    kernel = dlhub.kernel(tvm_ffi.convert(body), "x: f32[n], out y: f32[n]", align=4096)
    x = array(5)
    assert_same(jax.jit(kernel)(x), 2 * x)
    assert_same(jax.jit(jax.grad(lambda x: zoo.stranger()(x[1:], x[1:]).sum()))(x)[1:], 2 * x[1:])


def test_a_kernels_error_surfaces():
    wrong = dlhub.kernel(kernels.compiled(kernels.add()), "x: f32[n], y: f32[m], out z: f32[n]")
    with pytest.raises(jax.errors.JaxRuntimeError, match="shape"):
        jax.jit(wrong)(array(4), array(3)).block_until_ready()


def test_a_function_that_keeps_xlas_memory_is_an_error():
    kept = []
    kernel = dlhub.kernel(tvm_ffi.convert(lambda x, y: kept.append(x)), "x: f32[n], out y: f32[n]")
    with pytest.raises(jax.errors.JaxRuntimeError, match="kept an argument"):
        jax.jit(kernel)(array(4)).block_until_ready()


def test_other_frameworks_arrays_are_constants():
    x, values = array(4), zoo.values(4, seed=1)
    for constant in (values, torch.tensor(values)):
        gradient = jax.jit(jax.grad(lambda x, c=constant: zoo.product()(c, x).sum()))
        assert_same(gradient(x), values)


@both_ways
def test_without_a_rule_differentiating_names_defvjp(wrap):
    x = array(4)
    with pytest.raises(dlhub.Error, match=r"kernel has no gradient rule.*kernel\.defvjp"):
        wrap(jax.grad(lambda x: zoo.compiled_add()(x, x).sum()))(x)
    stopped = jax.grad(lambda x: (x * jax.lax.stop_gradient(zoo.compiled_add()(x, x))).sum())
    assert_same(wrap(stopped)(x), 2 * x)


@pytest.mark.parametrize(("rule", "message"), zoo.WRONG_RULES)
def test_a_wrong_rule_is_named(rule, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        jax.grad(lambda x: zoo.with_rule(rule)(x, jnp.ones(4)).sum())(array(4))


@both_ways
@pytest.mark.parametrize(
    "transform", [jax.jacfwd, jax.hessian, lambda f: lambda x: jax.jvp(f, [x], [x])]
)
def test_forward_mode_raises(wrap, transform):
    with pytest.raises(dlhub.ArgumentError, match="product has no forward-mode"):
        wrap(transform(lambda x: zoo.product()(x, x)))(array(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: zoo.add()(x, x[:3]), r"y must be float32\[n=4\], got float32\[3\]"),
        (lambda x: zoo.add()(x, [1.0]), "y must be float32.*got list"),
        (lambda x: zoo.add()(x, x, out=x), "z would be written in place.*Leave it out"),
        (lambda x: zoo.axpy()(1.0, x, x), "y would be written in place.*outputs='y'"),
        (lambda x: zoo.head()(x, x.argmax()), "m must be a plain number"),
        (lambda x: zoo.add()(x, x, to="torch"), "to must be 'jax'"),
        (lambda x: zoo.add()(x, x, stream=0), "JAX chooses the stream"),
        (lambda x: zoo.add()(x, torch.ones(4, requires_grad=True)), "y must not be tracked"),
        (lambda x: zoo.add()(torch.ones(4, requires_grad=True), x), "y must not be traced"),
        (lambda x: zoo.add()(x, jax.random.split(jax.random.key(0), 4)), "y must have a dtype"),
        (lambda x: zoo.in_numpy(np.sin)(x), "no signature.*Add one"),
        (lambda x: zoo.in_numpy(np.sin, "x: f32[n]")(x), "no out parameter"),
        (lambda x: zoo.in_numpy(np.sin, "x: f32[n], out y: f64[n]")(x), "x64"),
        (lambda x: zoo.in_numpy(np.sin, "x: f32[n], out y: int4[n]")(x), "whole bytes"),
        (lambda x: zoo.in_numpy(np.sin, "x: any, out y: f32[1]")([x]), "x must not hold arrays"),
    ],
)
def test_refusals_under_jit(call, message):
    with pytest.raises(dlhub.Error, match=message):
        jax.jit(call)(array(4))


def test_an_array_too_large_for_the_kernels_indices_is_refused():
    x = te.placeholder((te.var("n", "int32"),), "int8", "x")
    narrow = dlhub.kernel(kernels.named("narrow", [x, te.compute(x.shape, lambda i: x[i], "y")]))
    with pytest.raises(dlhub.ArgumentError, match=r"x must span fewer than 2\*\*31"):
        jax.jit(narrow).lower(jax.ShapeDtypeStruct((2**31,), "int8"))


def test_a_run_outlives_its_kernel_and_its_compiled_function():
    busy = jax.jit(lambda a: jax.lax.fori_loop(0, 40, lambda _, a: a @ a / 300, a)[0])
    kernel = dlhub.kernel(zoo.add())
    compiled = jax.jit(kernel).lower(jnp.ones(300), jnp.ones(300)).compile()
    pending = busy(jnp.ones((300, 300)))
    result = compiled(pending, pending)
    del kernel, compiled
    jax.clear_caches()
    gc.collect()
    assert_same(result, np.full(300, 2.0))


def test_redefined_kernels_give_the_new_code_and_are_freed():
    handlers = jax_tvm_ffi.registered_count
    x, alive = array(2), []
    jax.jit(zoo.add())(x, x)
    before = handlers()
    for offset in range(20):

        def body(x, y, offset=offset):
            y[:] = x + offset

        kernel = zoo.in_numpy(body, "x: f32[n], out y: f32[n]")
        kernel.defvjp(lambda inputs, outputs, grads: grads)
        loss = jax.value_and_grad(lambda x, kernel=kernel: kernel(x).sum())
        assert_same(jax.jit(loss)(x)[0], (x + offset).sum())
        alive += [weakref.ref(kernel), weakref.ref(body)]
    del kernel, body, loss
    for _ in range(3):
        jax.jit(jnp.sin)(x).block_until_ready()  # JAX frees what its threads let go on a later call
        gc.collect()
    assert handlers() == before
    assert not [each() for each in alive if each() is not None]
