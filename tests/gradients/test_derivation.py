"""Derived gradients against torch's autograd, in float64."""

import math
import os

import pytest
import torch
from gradients import catalogue
from gradients.catalogue import CASES, assert_same_derivatives, each, over, random
from gradients.random_kernels import random_kernel
from torch.testing import assert_close
from tvm import te, tirx, topi

import dlhub
from support.kernels import script

SEEDS = int(os.environ.get("DLHUB_RANDOM_KERNELS", "4"))  # `make test-gradients` tries more


def gradient(function, *values, dtype=torch.float64):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_kernel(name):
    inputs = catalogue.leaves(name)
    forward = "pooling" not in name and "d convolution" not in name  # their transposes suffice
    assert_same_derivatives(catalogue.kernel(name), CASES[name].torch, inputs, forward=forward)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_kernels(seed):
    ours, theirs, shape = random_kernel(seed)
    inputs = tuple(random(*shape, seed=i).requires_grad_() for i in range(2))
    assert_same_derivatives(dlhub.kernel(ours, "x: T[m, n], y: T[m, n]"), theirs, inputs)


def test_every_math_function():
    names = "exp exp2 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan"
    names = [*names.split(), "sinh", "cosh", "tanh", "asinh", "atanh", "abs", "floor"]
    unary = [(getattr(tirx, name), getattr(torch, name)) for name in names]
    pairs = [(lambda x, y, f=f: f(x), lambda x, y, f=g: f(x)) for f, g in unary]
    pairs += [(getattr(tirx, n), getattr(torch, n)) for n in ("pow", "atan2", "hypot", "copysign")]
    pairs += [
        (tirx.fmod, torch.fmod),
        (lambda x, y: tirx.acosh(x + y), lambda x, y: (x + y).acosh()),
    ]

    def ours(x, y):
        def applied(f):
            return te.compute(x.shape, lambda i: f(x[i], y[i]))

        return topi.concatenate([applied(f) for f, _ in pairs])

    def theirs(x, y):
        return torch.cat([f(x, y) for _, f in pairs])

    inputs = tuple(torch.tensor(v).double().requires_grad_() for v in ([0.3, 0.9], [1.4, 0.7]))
    assert_same_derivatives(dlhub.kernel(ours, "x: T[2], y: T[2]"), theirs, inputs, forward=False)


def test_any_order():
    kernel, inputs = catalogue.kernel("rms norm"), catalogue.leaves("rms norm")
    assert torch.autograd.gradcheck(kernel, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(kernel, inputs, check_fwd_over_rev=True, fast_mode=True)
    sine = dlhub.kernel(each(te.sin))
    for order in range(1, 5):
        sine = torch.func.grad(sine)
        assert sine(torch.tensor(0.5)).item() == pytest.approx(math.sin(0.5 + order * math.pi / 2))


def test_a_product_has_derivatives_at_its_zeros():
    kernel = catalogue.kernel("product")
    x = torch.tensor([[2.0, 0, 3], [0, 0, 5], [1, 2, 3]], dtype=torch.float64)
    assert torch.func.grad(lambda x: kernel(x).sum())(x).tolist() == [[0, 6, 0], [0] * 3, [6, 3, 2]]
    hessian = torch.func.hessian(lambda x: kernel(x).sum())(x)
    assert hessian[1, :, 1].tolist() == [[0, 5, 0], [5, 0, 0], [0, 0, 0]]
    assert hessian[0, :, 0].tolist() == [[0, 3, 0], [3, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize("choose", [te.if_then_else, tirx.Select])
def test_a_branch_that_is_not_taken_gives_no_nan(choose):
    inside = dlhub.kernel(each(lambda x: choose(x > 0, te.sqrt(x), x)))
    assert gradient(inside, -1, 0, 4) == [1, 1, 0.25]

    @dlhub.kernel
    def in_stages(x):
        root = topi.sqrt(x)
        return te.compute(x.shape, lambda i: choose(x[i] > 0, root[i], x[i]))

    assert gradient(in_stages, -1, 0, 4) == [1, 1, 0.25]
    x = torch.tensor([-1.0, 0, 4], dtype=torch.float64)
    assert torch.func.jvp(in_stages, (x,), (x * 0 + 1,))[1].tolist() == [1, 1, 0.25]


def test_an_output_that_is_not_used_gives_no_nan():
    both = dlhub.kernel(lambda x: (x * x, topi.sqrt(x)))
    assert gradient(lambda x: both(x)[0], -1, 0) == [-2, 0]


def test_ties_share_the_gradient_evenly():
    assert gradient(dlhub.kernel(lambda x: topi.max(x)), 3, 1, 3, 3, 3) == [0.25, 0] + [0.25] * 3
    assert gradient(dlhub.kernel(each(lambda x: te.max(x, 0.0))), -1, 0, 1) == [0, 0.5, 1]


def test_a_gradient_that_only_repeats_is_a_broadcast():
    x, sums = torch.ones(2, 3, requires_grad=True), dlhub.kernel(lambda x: topi.sum(x, 1))
    for _ in range(2):  # the second call takes a shorter way
        (found,) = torch.autograd.grad(sums(x), x, torch.tensor([1.0, 2]))
        assert (found.tolist(), found.stride()) == ([[1, 1, 1], [2, 2, 2]], (1, 0))


def test_a_nan_that_is_the_maximum_gets_its_gradient():
    assert gradient(dlhub.kernel(lambda x: topi.max(x)), 1, math.nan, 2) == [0, 1, 0]


def test_an_integer_output_is_no_obstacle():
    best = dlhub.kernel(lambda x: (topi.max(x), topi.argmax(x)))
    assert gradient(lambda x: best(x)[0], 1, 3, 2) == [0, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    dot = dlhub.kernel(lambda x, w: topi.sum(x * w), "x: T[n], w: T[1]")
    x, w = torch.ones(4096, dtype=dtype), torch.ones(1, dtype=dtype, requires_grad=True)
    (total := dot(x, w)).backward()
    assert (total.dtype, total.item(), w.grad.dtype, w.grad.item()) == (dtype, 4096, dtype, 4096)


def test_a_cast_passes_the_gradient_on_and_an_integer_stops_it():
    kernel = dlhub.kernel(each(lambda x: x.astype("float32") * x.astype("int32")))
    assert gradient(kernel, 2.5, -3.5) == [2, -3]


def test_a_gather_sums_over_repeated_indices():
    table, ids = random(4, 3).requires_grad_(), torch.tensor([[1, 1], [3, 1]])
    gather = dlhub.kernel(catalogue.gather)
    assert_same_derivatives(lambda t: gather(t, ids), lambda t: t[ids], (table,))


def test_empty_arrays():
    kernel = catalogue.kernel("matmul")
    for shapes in [((0, 2), (2, 3)), ((2, 0), (0, 3))]:
        inputs = tuple(random(*shape).requires_grad_() for shape in shapes)
        assert_same_derivatives(kernel, torch.matmul, inputs)


def tir(body, *, outputs=None):
    return dlhub.kernel(
        script(f"""
@T.prim_func(s_tir=True)
def written(x_handle: T.handle, y_handle: T.handle):
    n = T.int32()
    x = T.match_buffer(x_handle, (n,), "float64")
    y = T.match_buffer(y_handle, (n,), "float64")
    {body.strip()}
"""),
        outputs=outputs,
    )


def test_plain_loops_with_a_scratch_value_and_a_triangle():
    kernel = tir("""
    total = T.alloc_buffer((1,), "float64")
    for i in range(n):
        total[0] = T.float64(1)
        for j in range(i + 1):
            total[0] = total[0] + x[j] * x[j]
        y[i] = T.log(total[0])
    """)
    inputs = (random(5).requires_grad_(),)
    assert_same_derivatives(kernel, lambda x: (x * x).cumsum(0).log1p(), inputs)


def test_an_update_is_derived_from_the_old_values():
    kernel = tir("for i in range(n):\n        y[i] = y[i] * y[i] * x[i]", outputs="y")
    inputs = tuple(random(3, seed=i).requires_grad_() for i in range(2))
    assert_same_derivatives(lambda x, y: kernel(x, y.clone()), lambda x, y: y * y * x, inputs)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "for i in range(n):\n        y[i] = x[i]\n"
            "    for i in range(1, n):\n        y[i] = y[i] * y[i // 2]",
            r"`y\[i\] = y\[i\] \* y\[i // 2\]`: it reads y where another iteration writes it",
        ),
        (
            "for i in range(n):\n        y[i] = x[i]\n"
            "        while y[i] > T.float64(1):\n            y[i] = y[i] / T.float64(2)",
            r"`while y\[i\] > .*neither a loop",
        ),
        (
            'for i in range(n):\n        y[i] = T.call_pure_extern("float64", "cbrt", x[i])',
            "cbrt.*has no known derivative",
        ),
    ],
)
def test_what_cannot_be_derived_runs_and_names_its_statement(body, message):
    kernel, x = tir(body, outputs="y"), random(3).requires_grad_()
    y = kernel(x) if "out y" in str(kernel.signature) else kernel(x, torch.zeros_like(x))
    with pytest.raises(dlhub.ArgumentError, match=f"has no gradient rule.*{message}.*defvjp"):
        y.sum().backward()


def test_a_window_is_gathered_and_only_data_is_scattered():
    def scatters(kernel, *inputs):
        return "T.axis.opaque" in kernel.script(*inputs, gradient=True)

    for name in ("strided convolution", "clamped window", "upsampled", "reshape"):
        unscheduled = dlhub.kernel(CASES[name].te, CASES[name].signature, schedule=False)
        assert not scatters(unscheduled, *catalogue.leaves(name))
    gather = dlhub.kernel(catalogue.gather, schedule=False)
    assert scatters(gather, random(4, 3), torch.tensor([1, 2]))


def test_it_saves_only_what_it_reads_and_computes_only_what_is_wanted():
    def saved(function, *inputs):
        found = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: found.append(t) or t, lambda t: t):
            function(*inputs).sum().backward()
        return [tuple(each.shape) for each in found]

    matmul, (a, b) = catalogue.kernel("matmul"), catalogue.leaves("matmul")
    for _ in range(2):  # the second call takes the short way
        assert saved(matmul, a, b) == [(3, 4), (4, 5)]
        assert saved(matmul, a, b.detach()) == [(4, 5)]
        assert saved(catalogue.kernel("clamped window"), random(5).requires_grad_()) == []
    assert "grad_b" in matmul.script(a, b, gradient=True)
    assert "grad_b" not in matmul.script(a, b.detach(), gradient=True)


def test_a_rule_wins():
    kernel = dlhub.kernel(each(te.sin))
    assert gradient(kernel, 0, 0) == [1, 1]
    kernel.defvjp(lambda inputs, outputs, grads: 5 * grads[0])
    assert gradient(kernel, 0, 0) == [5, 5]
    with pytest.raises(dlhub.ArgumentError, match=r"no forward-mode.*defvjp rule"):
        torch.func.jacfwd(kernel)(torch.zeros(2))


def test_a_sum_over_a_strided_input_stays_strided():
    def squares(x):
        k = over(x.shape[1])
        return te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], k))

    kernel, x = dlhub.kernel(squares, strided=True, copy=False), random(3, 4).requires_grad_()
    kernel(x.T).sum().backward()
    assert_close(x.grad, 2 * x)
