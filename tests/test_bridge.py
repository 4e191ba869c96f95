"""`bridge`: plain calls, and gradients between torch and JAX."""

import functools
import gc
import importlib
import itertools
import pickle
import signal
import sys
import types
import weakref
from collections import namedtuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm_ffi
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

import dlhub

TYPES = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array, "tvm": tvm_ffi.Tensor}
Pair = namedtuple("Pair", "first second")
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def leaf(*shape, seed=0):
    return torch.tensor(values(*shape, seed=seed), requires_grad=True)


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-5), ours, theirs)


def increment(x):
    x += 1


def layer(xp):
    """Containers, keywords, and integer and plain results."""

    def function(weights, x, *, scale, index):
        y = xp.tanh(x @ weights["w"] + weights["b"]) * scale
        return {"y": y[index], "positive": y > 0, "note": "done"}

    return function


@pytest.mark.parametrize(("home", "caller"), list(itertools.permutations(TYPES, 2)))
def test_arguments_go_in_and_results_come_back(home, caller):
    def function(pair, *, options):
        assert isinstance(pair.first, TYPES[home])
        assert isinstance(options["x"], TYPES[home])
        return [options["x"], pair.second, None]

    x, y = (dlhub.convert(values(3, seed=seed), caller) for seed in (0, 1))
    result, text, nothing = dlhub.bridge(function, home)(Pair(x, "text"), options={"x": y})
    assert isinstance(result, TYPES[caller])
    assert (text, nothing) == ("text", None)
    assert_array_equal(dlhub.convert(result, "numpy"), values(3, seed=1))


def test_it_keeps_the_functions_name_and_binds_as_a_method():
    class Scaler:
        factor = 2

        def scale(self, x):
            """Doubles."""
            return x.mul(self.factor)

        scale = dlhub.bridge(scale, torch)

    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Doubles.")
    assert_array_equal(Scaler().scale(np.ones(2)), [2, 2])


def test_the_functions_own_arrays_pass_untouched():
    x, w = values(3), leaf(3)
    assert dlhub.bridge(lambda w: w, "torch")(w) is w
    dlhub.bridge(torch.mul, "torch")(jnp.asarray(x), w).sum().backward()
    assert_array_equal(w.grad, x)


def test_results_stay_on_the_callers_jax_device():
    device = jax.devices("cpu")[2]
    assert dlhub.bridge(np.sin, "numpy")(jax.device_put(values(3), device)).device == device


def test_writes_reach_the_caller_whether_shared_or_copied():
    x = np.zeros(4, np.float32)
    for view in (x, x[::-1], x[::-2]):
        dlhub.bridge(increment, "torch")(view)
    assert x.tolist() == [2, 3, 2, 3]
    swapped = np.zeros(2, ">f4")
    dlhub.bridge(increment, "torch")(swapped)
    assert swapped.tolist() == [1, 1]
    lazy = torch.tensor([1 + 2j]).conj()
    dlhub.bridge(increment, "numpy")(lazy)
    assert lazy.item() == 2 - 2j


def test_an_unchanged_copy_does_not_undo_a_write_through_another_argument():
    x = np.zeros(3)
    dlhub.bridge(lambda shared, copied: increment(shared), "torch")(x, x[::-1])
    assert x.tolist() == [1, 1, 1]


def test_a_write_to_a_read_only_argument_is_an_error_unless_copies_were_asked_for():
    x, writable = jnp.zeros(3), np.zeros(3)
    with pytest.raises(dlhub.ExchangeError, match=r"increment: args\[0\] is read-only.*copy=True"):
        dlhub.bridge(increment, "torch")(x)
    for each in (x, writable):
        dlhub.bridge(increment, "torch", copy=True)(each)
        assert not each.any()


def test_copy_readonly_and_narrow():
    x = jnp.ones(4)
    with pytest.raises(dlhub.ExchangeError, match=r"kwargs\['input'\] .* copy=False"):
        dlhub.bridge(torch.sin, "torch", copy=False)(input=x)
    address = dlhub.bridge(torch.Tensor.data_ptr, "torch", copy=False, readonly=True)(x)
    assert address == x.unsafe_buffer_pointer()
    with pytest.raises(dlhub.ExchangeError, match="narrow=True"):
        dlhub.bridge(jnp.sin, "jax")(np.ones(2))
    assert dlhub.bridge(jnp.sin, "jax", narrow=True)(np.ones(2)).dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3, "numpy"), {}, "fn must be callable, got int"),
        ((np.sin, "torhc"), {}, "Did you mean 'torch'"),
        ((np.sin, "numpy"), {"copy": "no"}, "copy must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.bridge(*arguments, **options)


def test_a_jax_function_inside_torch():
    def results(function):
        weights, x = {"w": leaf(3, 2), "b": leaf(2, seed=1)}, torch.tensor(values(4, 3))
        result = function(weights, x, scale=2.0, index=torch.tensor([2, 0], dtype=torch.int32))
        loss = result["y"].sin().sum()
        grads = [torch.autograd.grad(loss, [*weights.values()], retain_graph=True) for _ in "12"]
        assert result.pop("note") == "done"
        return result, grads

    assert_close(results(dlhub.bridge(layer(jnp), "jax")), results(layer(torch)))


def test_a_jitted_function_is_traced_once_for_each_form_of_call():
    traces = []

    @functools.partial(jax.jit, static_argnames="swap")
    def function(pair, key, swap, scale):
        traces.append(swap)
        z, a = (pair["a"], pair["z"]) if swap else (pair["z"], pair["a"])
        return {"y": jnp.sin(z) * a * scale + jax.random.uniform(key), "count": jnp.int32(3)}

    bridged = dlhub.bridge(function, "jax")
    calls = [(2, False, torch.tensor(2.0)), (3, True, torch.tensor(2.0)), (3, True, 2.0)]
    for seed, (size, swap, scale) in enumerate(calls * 2):
        z, a, key = leaf(size, seed=seed), leaf(size, seed=9), jax.random.key(seed)
        result = bridged({"z": z, "a": a}, key, swap=swap, scale=scale)
        expected = (a.sin() * z if swap else z.sin() * a) * 2 + float(jax.random.uniform(key))
        assert_close(result, {"y": expected, "count": torch.tensor(3, dtype=torch.int32)})
        assert_close(*(torch.autograd.grad(y.sum(), (z, a)) for y in (result["y"], expected)))
    assert traces == [False, True, True]


def test_a_bridge_that_has_compiled_its_passes_is_freed():
    weight = np.ones(2, np.float32)
    alive = weakref.ref(function := jax.jit(lambda x: x * weight))
    dlhub.bridge(function, "jax")(leaf(2)).sum().backward()
    del function
    gc.collect()
    assert alive() is None


def test_a_jax_function_has_higher_derivatives_in_torch():
    function = dlhub.bridge(lambda x, y: jnp.sin(x) * y**2, "jax")
    inputs = (leaf(2).double(), leaf(2, seed=1).double())
    with jax.enable_x64():
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)


def test_a_jax_function_under_torch_func_and_torch_compile():
    sin, xs = dlhub.bridge(jax.jit(jnp.sin), "jax"), leaf(2, 3)
    assert_close(torch.vmap(torch.func.grad(lambda x: sin(x).sum()))(xs), xs.cos())
    torch.compile(lambda x: sin(2 * x).sum(), backend="aot_eager")(xs).backward()
    assert_close(xs.grad, 2 * (2 * xs).cos())


def test_narrowed_arguments_get_wide_gradients():
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    dlhub.bridge(jnp.square, "jax", narrow=True)(x).sum().backward()
    assert_close(x.grad, 2 * x)


def test_what_torch_cannot_do_with_a_bridge_is_refused():
    sin, x = dlhub.bridge(jnp.sin, "jax"), torch.ones(2)

    class Module(torch.nn.Module):
        def forward(self, x):
            return sin(x)

    with pytest.raises(dlhub.ArgumentError, match="sin is a jax function, which a torch graph"):
        torch.export.export(Module(), (x,))
    with pytest.raises(dlhub.ArgumentError, match="forward-mode"):
        torch.func.jvp(sin, (x,), (x,))


@both_ways
def test_a_torch_function_inside_jax(wrap):
    def results(function):
        def loss(weights, x):
            result = function(weights, x, scale=2.0, index=np.int32([2, 0]))
            assert result.pop("note") == "done"
            return jnp.sin(result["y"]).sum(), result

        weights = {"w": values(3, 2), "b": values(2, seed=1)}
        return wrap(jax.value_and_grad(loss, has_aux=True))(weights, jnp.asarray(values(4, 3)))

    assert_same(results(dlhub.bridge(layer(torch), "torch")), results(layer(jnp)))


@both_ways
def test_a_torch_function_has_higher_derivatives_in_jax(wrap):
    function = wrap(dlhub.bridge(lambda x, y, unused: x.sin() * y**2, "torch"))
    with jax.enable_x64():
        inputs = tuple(jnp.asarray(values(2, seed=seed), "float64") for seed in range(3))
        check_grads(function, inputs, order=2, modes=["rev"])


def test_a_torch_function_is_differentiated_whatever_torchs_mode():
    gradient = jax.grad(lambda x: dlhub.bridge(torch.mul, "torch")(x, x + 1))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert gradient(3.0) == 7


def test_a_torch_function_under_vmap_scan_and_shard_map():
    def results(sin):
        mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
        sharded = jax.shard_map(sin, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
        functions = (jax.vmap(sin), lambda xs: jax.lax.map(sin, xs), sharded)
        return [jax.jit(jax.grad(lambda xs, f=f: f(xs).sum()))(values(4, 3)) for f in functions]

    assert_same(results(dlhub.bridge(torch.sin, "torch")), results(jnp.sin))


@both_ways
def test_a_module_in_training_draws_once_and_counts_once(wrap):
    norm = torch.nn.BatchNorm1d(3)
    dropout = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Dropout(0.5))

    def loss(x):
        y = dlhub.bridge(dropout, "torch", copy=True)(x)
        return y.sum() + dlhub.bridge(norm, "torch")(x).sum() * 0, y

    step = wrap(jax.grad(loss, has_aux=True))
    (gradient, y), (_, other) = jax.block_until_ready([step(jnp.ones((50, 3))) for _ in "12"])
    assert_array_equal(gradient, y)
    assert (y != other).any()
    assert norm.num_batches_tracked == 2
    assert norm.weight.grad is None


@both_ways
def test_complex_gradients_follow_each_frameworks_convention(wrap):
    z = np.complex64([1 + 2j, 3 - 1j])
    in_jax = (dlhub.bridge(torch.square, "torch"), jnp.square)
    assert_same(*(wrap(jax.grad(lambda z, f=f: (f(z) * 3j).real.sum()))(z) for f in in_jax))
    in_torch, t = (dlhub.bridge(jnp.square, "jax"), torch.square), torch.tensor(z).requires_grad_()
    assert_close(*(torch.autograd.grad((f(t) * 3j).real.sum(), t) for f in in_torch))


def test_a_numpy_function_runs_under_jit():
    a, b = values(3, 3), values(3)
    solve = jax.jit(dlhub.bridge(np.linalg.solve, "numpy"))
    assert_same(solve(a, b), np.linalg.solve(a, b))
    assert jax.jit(dlhub.bridge(np.argmax, "numpy", narrow=True))(b) == b.argmax()


def test_a_numpy_function_never_drops_a_gradient():
    sin, x = dlhub.bridge(np.sin, "numpy"), leaf(3)
    y = sin(x)
    assert_close(y, x.sin())
    with pytest.raises(dlhub.Error, match="sin is a numpy function, so no gradient"):
        y.sum().backward()
    with pytest.raises(dlhub.Error, match="sin is a numpy function, so no gradient"):
        jax.grad(lambda x: sin(x).sum())(values(3))


def test_an_array_kept_by_a_jitted_function_stays_whole():
    kept = []
    function = dlhub.bridge(lambda x: kept.append(x) or x, "numpy")
    compiled = jax.jit(lambda x: function(x + 1) * 2)
    for start in range(3):
        compiled(jnp.full(1000, float(start))).block_until_ready()
    assert [set(each) for each in kept[1:]] == [{1}, {2}, {3}]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x[x > 0],
            r"must be float32\[3\], as it was for sample values, got float32\[1\]",
        ),
        (lambda x: (x, str(x.sum())), "must differ only in its arrays"),
        (lambda x: x if x.min() > 0 else {}["missing"], "KeyError: 'missing'"),
    ],
)
def test_what_goes_wrong_under_jit_surfaces(function, message):
    first = jax.jit(lambda x: dlhub.bridge(function, "numpy")(x)[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        first(jnp.float32([1, -1, -1])).block_until_ready()


def test_what_jax_cannot_do_with_a_bridge_is_refused():
    x = jnp.ones(2)
    with pytest.raises(
        dlhub.ArgumentError, match=r"must be arrays .* under jit or vmap, got float"
    ):
        jax.jit(dlhub.bridge(lambda x: x.sum().item(), "torch"))(x)
    with pytest.raises(dlhub.ArgumentError, match="under a transform, got SimpleNamespace"):
        jax.vjp(dlhub.bridge(lambda x: types.SimpleNamespace(y=x), "torch"), x)
    with pytest.raises(dlhub.ExchangeError, match="copy=False"):
        jax.jit(dlhub.bridge(np.sin, "numpy", copy=False))(x)
    with pytest.raises(dlhub.ArgumentError, match="forward-mode"):
        jax.jvp(dlhub.bridge(torch.sin, "torch"), [x], [x])
    with pytest.raises(dlhub.ArgumentError, match=r"args\[1\] must not be tracked"):
        jax.jit(lambda x: dlhub.bridge(np.add, "numpy")(x, leaf(2)))(x)


@both_ways
@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_a_checkpoint_keeps_the_forward_passs_draws(wrap, policy):
    norm = torch.nn.BatchNorm1d(3)
    dropout = dlhub.bridge(torch.nn.Dropout(0.5), "torch")
    noise = dlhub.bridge(lambda x: np.random.default_rng().random(x.shape, "f"), "numpy")

    def block(x):
        y = jax.jit(dropout)(x) * noise(jax.lax.stop_gradient(x))
        return y.sum() + (dlhub.bridge(norm, "torch")(x) ** 2).sum() * 0, y

    step = jax.grad(jax.checkpoint(block, policy=policy), has_aux=True)
    gradient, y = wrap(step)(jnp.ones((50, 3)))
    assert_allclose(gradient, y, rtol=1e-6)
    assert norm.num_batches_tracked == 1


@both_ways
def test_a_branch_that_is_not_taken_gets_no_gradient_under_vmap(wrap):
    def gradients(root):
        def branching(x):
            return jax.lax.cond(x[0, 0] > 2, lambda x: root(x).sum(), jnp.sum, x)

        return wrap(jax.vmap(jax.grad(branching)))(jnp.float32([[[4]], [[1]]]))

    # This one would raise on the zeros that JAX gives such a branch.
    cholesky = dlhub.bridge(torch.linalg.cholesky, "torch")
    assert_same(gradients(lambda x: cholesky(x * 1)), gradients(jnp.sqrt))


@both_ways
def test_a_gradient_through_shard_map_under_a_mesh(wrap):
    def gradient(layer):
        mesh = jax.make_mesh((2,), ("i",))
        x = jax.device_put(values(8, 4), jax.NamedSharding(mesh, P("i")))
        w = jax.device_put(values(4, seed=1), jax.NamedSharding(mesh, P()))
        sharded = jax.shard_map(layer, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
        with jax.set_mesh(mesh):
            return wrap(jax.grad(lambda w, x: sharded(x, w).sum()))(w, x)

    ours = gradient(dlhub.bridge(lambda x, w: (x * w).tanh(), "torch"))
    assert_same(ours, gradient(lambda x, w: jnp.tanh(x * w)))


@pytest.mark.parametrize("derivative", ["jacobian", "hessian"])
def test_a_vectorized_derivative_of_a_jax_function(derivative):
    def found(sin):
        differentiate = getattr(torch.autograd.functional, derivative)
        return differentiate(lambda x: (sin(x) * x.flip(0)).sum(), leaf(3), vectorize=True)

    assert_close(found(dlhub.bridge(jnp.sin, "jax")), found(torch.sin))


def test_an_output_may_be_changed_in_place():
    x = leaf(4)
    dlhub.bridge(jnp.exp, "jax")(x).mul_(2).sum().backward()
    assert_close(x.grad, 2 * x.exp())


@both_ways
def test_int32_labels_get_the_remedy(wrap):
    def gradient(loss):
        return wrap(jax.grad(dlhub.bridge(loss, "torch")))(values(4, 2), jnp.arange(4) % 2)

    cross_entropy, logits = torch.nn.functional.cross_entropy, leaf(4, 2)
    with pytest.raises(RuntimeError, match=r"Call \.long\(\) on them inside the function"):
        gradient(cross_entropy)
    cross_entropy(logits, torch.arange(4) % 2).backward()
    assert_same(gradient(lambda x, labels: cross_entropy(x, labels.long())), logits.grad.numpy())


@pytest.fixture
def _ctrl_c():
    """A shell starts a job in the background with it ignored."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize("calls_before", [0, 2])  # JAX's first call takes another way
def test_ctrl_c_under_jit_is_a_keyboard_interrupt(calls_before):
    def layer(x):
        if x[0] < 0:
            signal.raise_signal(signal.SIGINT)
        return x + 1

    compiled, tracer = jax.jit(dlhub.bridge(layer, "torch")), sys.gettrace()
    for _ in range(calls_before):
        compiled(jnp.ones(2))
    with pytest.raises(KeyboardInterrupt):
        compiled(-jnp.ones(2)).block_until_ready()
    assert sys.gettrace() is tracer
    assert compiled(jnp.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
@pytest.mark.parametrize(
    ("function", "home"),
    [
        (torch.sin, "torch"),
        (np.sin, np),
        (jnp.sin, "jax"),
        (lambda x: jnp.sin(x), jnp),
        (jax.jit(lambda x: jnp.sin(x)), "jax"),
        (functools.partial(lambda x, by: np.sin(x * by), by=1), "numpy"),
    ],
)
def test_it_pickles_with_its_options(pickler, function, home):
    again = pickler.loads(pickler.dumps(dlhub.bridge(function, home, narrow=True)))
    assert_same(again(np.float64([1, 2])), np.sin([1, 2]))


def test_a_pickled_module_keeps_one_layer_for_its_bridge():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    model.from_numpy = dlhub.bridge(model[0], "torch")
    again = pickle.loads(pickle.dumps(model))
    torch.nn.init.constant_(again[0].weight, 3)
    assert again.from_numpy(np.ones(2, np.float32)).tolist() == [6]


def test_a_decorated_function_pickles_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "decorated.py").write_text(
        "import functools, dlhub\n"
        "@functools.partial(dlhub.bridge, framework='torch')\n"
        "def negate(x): return x.neg()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    negate = importlib.import_module("decorated").negate
    assert pickle.loads(pickle.dumps(negate)) is negate
