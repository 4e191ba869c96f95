"""Kernels that are written once, as a function of te tensors."""

import concurrent.futures
import gc
import pickle
import sys
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from gradients import catalogue
from gradients.catalogue import each, random
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as F
from torch.testing import assert_close
from tvm import te, topi

import dlhub
from dlhub._kernels.generic import variants
from support.processes import run_python


@dlhub.kernel(signature="x: T[*s, d], w: T[d], eps: float32 = 1e-5")
def rms_norm(x, w, eps):
    """Scales each row."""
    return catalogue.rms_norm(x, w, eps)


@dlhub.kernel
def scaled_sum(x, axis=None, *, scale=1.0):
    total = topi.sum(x, axis)
    return te.compute(total.shape, lambda *i: total(*i) * scale)


def counted(function, signature=None):
    traces = []
    return dlhub.kernel(lambda *a: traces.append(a) or function(*a), signature), traces


def runs_python(call):
    call(), call()  # the first is planned, and the second asks which dtypes the framework makes
    seen = []
    sys.setprofile(lambda frame, event, _: seen.append(frame.f_globals["__name__"]))
    call()
    sys.setprofile(None)
    return any(name.startswith("dlhub") for name in seen)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((8,), torch.float64), ((2, 3, 8), torch.bfloat16), ((5, 8), torch.float32)],
)
def test_every_dtype_and_rank(shape, dtype):
    x, w = random(*shape, dtype=dtype), random(8, seed=1, dtype=dtype)
    assert_close(rms_norm(x, w), F.rms_norm(x.double(), (8,), w.double(), 1e-5).to(dtype))


def test_it_is_a_kernel_that_is_named_after_its_function():
    assert isinstance(rms_norm, dlhub.Kernel)
    assert (rms_norm.__name__, rms_norm.__doc__) == ("rms_norm", "Scales each row.")
    assert str(rms_norm.signature) == "x: T[*s, d], w: T[d], eps: float32 = 1e-05"
    assert repr(scaled_sum) == "<dlhub.Kernel scaled_sum(x, axis=None, *, scale=1.0)>"


def test_it_is_traced_once_for_each_dtype_and_rank():
    kernel, traces = counted(topi.exp, "x: T[*s]")
    for shape in [(2, 3), (4, 4), (1, 5), (0, 2)]:
        assert_allclose(kernel(np.ones(shape)), np.exp(np.ones(shape)))
    assert len(traces) == 1
    kernel(torch.ones(2, 2)), kernel(jnp.ones((3, 3))), kernel(np.ones(3))
    assert len(traces) == 3


def test_without_a_signature_equal_sizes_share_a_symbol_and_ones_are_static():
    add, traces = counted(topi.add)
    for first, second in [((2, 3), (3,)), ((5, 4), (4,)), ((3, 3), (3,)), ((4, 1), (5,))] * 2:
        x, y = random(*first), random(*second)
        assert_close(add(x, y), x + y)
    assert len(traces) == 3
    assert str(add.specialize(x, y).signature).startswith("a_0: float64[n, 1], a_1: float64[m]")


def test_a_variant_never_takes_a_call_that_would_be_traced_otherwise():
    ranks = dlhub.kernel(lambda x: topi.squeeze(x))
    square = dlhub.kernel(lambda x: x * float(x.shape[0].same_as(x.shape[1])))
    for _ in range(2):
        assert [ranks(np.ones(shape)).shape for shape in [(2, 3), (1, 3)]] == [(2, 3), (3,)]
        assert [square(np.ones(shape))[0, 0] for shape in [(2, 3), (3, 3)]] == [0, 1]


def test_floats_vary_and_other_values_are_static():
    x = np.arange(6.0).reshape(2, 3)
    for _ in range(2):
        assert scaled_sum(x) == 15
        assert scaled_sum(x, scale=0.1) == 15 * 0.1  # in float64, as x is
        assert_array_equal(scaled_sum(x, 0), x.sum(0))
        assert_array_equal(scaled_sum(axis=np.int64(1), x=x, scale=2.0), 2 * x.sum(1))
    assert "scale: float32 = 1.0" in str(scaled_sum.specialize(x.astype("f4")).signature)
    kernel, traces = counted(lambda x, value: topi.identity(x))
    for value in [1, True, (1,), (True,), (1.0,), "1", None, 1.0, 2.0] * 2:
        kernel(x, value)
    assert [repr(value) for _, value in traces[:-1]] == [
        *("1", "True", "(1,)", "(True,)", "(1.0,)", "'1'", "None")
    ]


def test_a_signature_gives_literal_sizes_scalars_text_and_optional_arrays():
    @dlhub.kernel(signature="x: T[2*n, 3], count: int32, mode: str, bias: T[3] | None")
    def pick(x, count, mode="even", bias=None):
        assert int(x.shape[1]) == 3
        rows = te.compute((count, 3), lambda i, j: x[2 * i + (mode == "odd"), j])
        return rows if bias is None else rows + bias

    x = np.arange(12.0).reshape(4, 3)
    for _ in range(2):
        assert_array_equal(pick(x, 2), x[::2])
        assert_array_equal(pick(x, 1, "odd", x[0]), x[1:2] + x[0])
    with pytest.raises(dlhub.ArgumentError, match="No whole n"):
        pick(x[:3], 1)


def test_results_that_are_inputs_or_repeat_get_arrays_of_their_own():
    x = np.arange(3.0)
    first, second, third = dlhub.kernel(lambda x: (x, y := x + x, y))(x)
    assert [first.tolist(), second.tolist(), third.tolist()] == [[0, 1, 2], [0, 2, 4], [0, 2, 4]]
    assert not np.shares_memory(first, x)


def test_a_warm_call_runs_no_python():
    x, w, given = torch.ones(2, 8), torch.ones(8), torch.empty(2, 8)
    half = np.ones((2, 3), ml_dtypes.bfloat16)
    for call in [
        lambda: rms_norm(x, w),
        lambda: rms_norm(x, eps=0.5, w=w, out=given),
        lambda: (scaled_sum(x, (0, 1), scale=2.0), scaled_sum(half, 1, to="numpy")),
    ]:
        assert not runs_python(call)
    assert_close(given, x / 1.5**0.5)


def test_a_warm_call_nests_its_results_with_no_python():
    def parts(x):
        return {"low": x - 1, 2: [(x + 1,), None, "text"]}

    kernel, alone, x = dlhub.jit(parts), dlhub.jit(lambda x: [x + 1]), np.float32(3)[None]
    assert not runs_python(lambda: (kernel(x), alone(x)))
    kernel(x)[2].clear()
    assert (kernel(x), alone(x)) == (parts(x), [x + 1])


def test_one_gather_serves_the_indices_of_both_frameworks():
    gather, table = dlhub.kernel(catalogue.gather, "table: T[v, d], ids: I[*s]"), random(5, 2)
    ids = torch.tensor([4, 0, 4])
    assert_close(gather(table, ids), table[ids])
    found = jax.jit(jax.grad(lambda t, ids: gather(t, ids).sum()))(
        jnp.ones((5, 2)), ids.int().numpy()
    )
    assert found[:, 0].tolist() == [1, 0, 0, 0, 2]


def test_specialize_gives_a_kernel_that_saves(tmp_path):
    x, w = torch.ones(2, 8), torch.ones(8)
    plain = rms_norm.specialize(x, w)
    assert plain is rms_norm.specialize(x[:1], w, 0.5) is plain.specialize(x, w)
    dlhub.save(tmp_path / "norm.so", {"norm": plain})
    assert_close(dlhub.load(tmp_path / "norm.so").norm(x, w), rms_norm(x, w))
    for call in (
        lambda: dlhub.save(tmp_path / "a.so", {"k": rms_norm}),
        lambda: dlhub.kernel(rms_norm),
    ):
        with pytest.raises(dlhub.ArgumentError, match=r"generic.*\.specialize\("):
            call()
    assert rms_norm.explain(x.T.contiguous().T, w).copies


def test_variants_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    kernel, x = dlhub.kernel(lambda x, count: x * count), np.ones(2)
    alive = [weakref.ref(kernel.specialize(x, count)) for count in range(4)]
    gc.collect()
    assert [each() is not None for each in alive] == [False, False, True, True]
    assert kernel(x, 1).tolist() == [1, 1]


def test_many_threads_trace_each_variant_once():
    kernel, traces = counted(lambda x, count: x * count)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda i: kernel(np.ones(2), i % 3)[0], range(300)))
    assert (found, len(traces)) == ([0, 1, 2] * 100, 3)


def test_a_rule_serves_every_variant_and_sees_static_values():
    kernel, x = dlhub.kernel(lambda x, power: x * x), torch.ones(2, requires_grad=True)
    kernel(x, 2)
    kernel.defvjp(lambda inputs, outputs, grads: (inputs[1] * grads[0], None))
    assert [torch.autograd.grad(kernel(x, n).sum(), x)[0][0] for n in (2, 7)] == [2, 7]
    assert jax.grad(lambda x: kernel(x, 3).sum())(jnp.ones((1, 1))) == 3


def test_under_autocast_arrays_of_one_dtype_variable_are_promoted():
    x, w = random(2, 8, dtype=torch.bfloat16), torch.ones(8, requires_grad=True)
    for _ in range(2):
        with torch.autocast("cpu"):
            assert_close(y := rms_norm(x, w), rms_norm(x.float(), w))
        assert torch.autograd.grad(y.sum(), w)[0].dtype == torch.float32
        with pytest.raises(dlhub.ArgumentError, match=r"w must be T=bfloat16.*cast it"):
            rms_norm(x, w)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: [x[i] for i in range(x.shape[0])],
            r"range\(x\.shape.*symbolic.*te\.reduce_axis",
        ),
        (lambda x: x if x.shape[0] > 2 else -x, r"test_generic\.py:\d+.*te\.if_then_else"),
        (lambda x: x * x.shape[0] ** -0.5, r"\(x: float64\[n\]\).*size\.astype"),
        (lambda x: x.cumsum(), r"AttributeError.*dlhub\.bridge"),
        (lambda x: x[0] * 2, "must return a te tensor.*got Mul"),
        (lambda x: None, "must return a te tensor.*got None"),
        (
            lambda x: te.compute((), lambda: te.sum(x[r := catalogue.over(3)], r, where=r > 0)),
            r"ignores where=.*te\.if_then_else",
        ),
    ],
)
def test_an_error_in_the_function_says_what_to_change(function, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.kernel(function)(np.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rms_norm(x, x[:2]), r"w must be T=float64\[d=3\], got float64\[2\]"),
        (lambda x: scaled_sum(x * 1j), "x must have a dtype that TVM computes in, got complex128"),
        (lambda x: rms_norm(x), "w is missing"),
        (lambda x: rms_norm(x, [1.0]), r"w must be T\[d\], got list"),
        (lambda x: scaled_sum(x, [0]), "axis must be an array, a float, or a static.*got list"),
        (lambda x: scaled_sum(x, size=2), r"'size'\. Call it as scaled_sum\(x, axis"),
        (lambda x: dlhub.kernel(each(abs), "x: T[n], out y: T[n]"), "lists the inputs"),
        (lambda x: dlhub.kernel(each(abs), "x: T[n], y: T[n]"), "must list the parameters"),
        (lambda x: dlhub.kernel(each(abs), outputs="x"), "Leave outputs out"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        call(np.ones(3))


def test_it_pickles_as_a_function_does():
    assert pickle.loads(pickle.dumps(rms_norm)) is rms_norm
    local = dlhub.kernel(lambda x: x * x, "x: T[n]")
    local.defvjp(lambda inputs, outputs, grads: local(grads[0] * 3))
    source = f"""
        import pickle, jax
        kernel = pickle.loads({pickle.dumps(local)!r})
        print(*jax.value_and_grad(lambda x: kernel(x).sum())(jax.numpy.full(1, 2.0)))
    """
    assert run_python(source) == "4.0 [9.]"
