"""Each test runs by jaxlib's private import and by the public one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dlhub
from dlhub._arrays import registry
from dlhub.adapters._jax import jax_framework
from dlhub.adapters._jax._adapter import find_quick_dlpack
from support import kernels
from support.arrays import address, assert_same, filled


@pytest.fixture(autouse=True, params=["quick", "public"])
def route(request, monkeypatch):
    if request.param == "public":
        registry.framework_named("jax")
        monkeypatch.setitem(registry._by_name, "jax", jax_framework(None))
    registry._forget_types()
    yield
    registry._forget_types()


@pytest.fixture(scope="module")
def add():
    return dlhub.kernel(kernels.add())


def test_this_jax_has_the_quick_import():
    assert find_quick_dlpack() is not None


def test_read_only_memory_is_shared_both_ways():
    x = filled([1, 2])
    x.flags.writeable = False
    back = dlhub.convert(dlhub.convert(x, "jax"), "numpy")
    assert (address(back), back.flags.writeable) == (address(x), False)


def test_jax_memory_is_never_written(add):
    x = jnp.ones(3)
    dlhub.convert(x, "torch").add_(1)
    with pytest.raises(dlhub.ExchangeError, match=r"z must be writable.*read-only"):
        add(x, x, x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("offset", "copy"), [(4, None), (0, True)])
def test_a_copy_is_complete_on_return(offset, copy):
    for _ in range(10):
        x = filled(np.ones(1 << 20), offset=offset)
        result = dlhub.convert(x, "jax", copy=copy)
        x[:] = 0
        assert result.min() == 1


def test_values_that_are_still_being_computed_are_waited_for():
    x = jnp.ones((600, 600))
    assert dlhub.convert(x @ x @ x, "numpy")[-1, -1] == 360_000


def test_a_transpose_suits_a_function_compiled_ahead_of_time():
    compiled = jax.jit(lambda x: x + 1).lower(jnp.ones((3, 2))).compile()
    x = filled(np.arange(6).reshape(2, 3)).T
    assert_same(compiled(dlhub.convert(x, "jax")), x + 1)
    odd = dlhub.convert(x, "jax", contiguous=False)
    assert_same(dlhub.convert(odd, "numpy"), x)


def test_64_bit_data_needs_x64_or_narrow():
    big = np.int64([2**40 + 5])
    with pytest.raises(dlhub.ExchangeError, match=r"x is int64.*narrow=True.*jax_enable_x64"):
        dlhub.convert(big, "jax")
    with pytest.raises(dlhub.ExchangeError, match="don't fit int32"):
        dlhub.convert(big, "jax", narrow=True)
    with pytest.raises(dlhub.ExchangeError, match="copy=False"):
        dlhub.convert(np.ones(1), "jax", narrow=True, copy=False)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8"), (">f8", "f4")]:
        x = np.array([[1, 2], [3, 2**31 - 1]], wide).T
        assert_same(dlhub.convert(x, "jax", narrow=True), x.astype(narrow))
    assert dlhub.convert(big, "numpy", narrow=True) is big
    with jax.enable_x64(True):
        assert_same(dlhub.convert(big, "jax", narrow=True), big)


def test_a_64_bit_output_is_refused_before_the_kernel_runs():
    add, x = dlhub.kernel(kernels.add("float64")), np.ones(2)
    assert add(x, x).tolist() == [2, 2]
    with pytest.raises(dlhub.ExchangeError, match="add: z is float64"):
        add(x, x, to="jax")
    with jax.enable_x64(True):
        assert_same(add(x, x, to="jax"), x * 2)


@pytest.mark.parametrize("spec", [PartitionSpec("i"), PartitionSpec()])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sharded_and_replicated_arrays_are_gathered(spec, dtype):
    expected = np.arange(8).astype(dtype)
    x = jax.device_put(expected, NamedSharding(Mesh(jax.devices(), "i"), spec))
    assert_same(dlhub.convert(x, "torch"), expected)
    assert_same(dlhub.kernel(kernels.add(dtype))(x, x), expected + expected)
    assert dlhub.convert(x, "jax") is x
    assert "4 devices" in dlhub.explain(x, "numpy").steps[0].reason


def test_the_second_cpu_device(add):
    second = jax.devices()[1]
    x = jax.device_put(np.float32([1, 2]), second)
    assert str(dlhub.view(x).device) == "cpu"
    assert dlhub.convert(x, "tvm").device.index == 0
    for _ in range(2):
        assert (add(x, x) + x).devices() == {second}
    for source in (filled([1]), jnp.ones(1)):
        assert dlhub.convert(source, x).devices() == {second}
        assert dlhub.convert(source, "jax", device=second).devices() == {second}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_result_survives_deletion_and_donation(dtype):
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    for destroy in (lambda x: x.delete(), lambda x: bump(x).block_until_ready()):
        x = jnp.ones(1 << 16, dtype)
        result = dlhub.convert(x, "numpy")
        destroy(x)
        assert jnp.zeros(1 << 16, dtype).sum() == 0
        assert (result == 1).all()


def test_donating_a_shared_array_leaves_its_source():
    x = filled(np.ones(64))
    jax.jit(lambda x: x + 1, donate_argnums=0)(dlhub.convert(x, "jax")).block_until_ready()
    assert (x == 1).all()


def test_a_deleted_array_is_refused_after_live_ones(add):
    x = jnp.ones(3)
    for use in (lambda x: dlhub.convert(x, "numpy"), dlhub.view, lambda x: add(x, x)):
        use(x)
        deleted = x + 1
        deleted.delete()
        with pytest.raises(dlhub.ExchangeError, match="deleted or donated"):
            use(deleted)


def test_refusals():
    with pytest.raises(dlhub.ExchangeError, match="PRNG key"):
        dlhub.convert(jax.random.key(0), "numpy")
    with pytest.raises(dlhub.ExchangeError, match="tracer"):
        jax.jit(lambda x: dlhub.convert(x, "numpy"))(jnp.ones(3))
