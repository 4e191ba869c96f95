"""Math functions on a CPU. `make test-math` takes the inline ones through every float32."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, te, tirx, topi

import dlhub
from dlhub._compiler.cpu.pipeline import generate
from dlhub._compiler.targets import compiling
from support.accuracy import (
    INLINE,
    LANES,
    TARGETS,
    any_floats,
    applying,
    exact,
    exponents_for,
    inline,
    worst_error,
)
from support.kernels import named, size

SIZES = [0, 1e-45, 1e-39, 1e-8, 1e-5, 0.5, 1, 2, 3, 88.7, 103, 2**23 + 1, 2**24, 3e38, np.inf]
EDGES = np.array([sign * size for size in [*SIZES, np.nan] for sign in (1, -1)], np.float32)
FROM_C = ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "log10", "sinh", "tan"]


def sample():
    generator = np.random.default_rng(0)
    everyday = [generator.normal(0, scale, 1 << 15) for scale in (1, 40)]
    right_angles = np.arange(1 << 15) * 21 * np.pi / 2
    parts = [EDGES, *everyday, right_angles]
    return np.concatenate([*(x.astype("f") for x in parts), any_floats(generator, 1 << 17)])


def bits(x):
    return np.where(np.isnan(x), np.float32("nan"), x).view(np.int32)


@pytest.mark.parametrize("target", TARGETS.values())
@pytest.mark.parametrize("name", [*INLINE, "pow"])
def test_float32_is_within_4_ulp_and_the_same_in_any_lane(name, target):
    x = sample()
    arguments = [x]
    if name == "pow":
        pairs = [grid.ravel() for grid in np.meshgrid(EDGES, EDGES)]
        exponents = exponents_for(x, np.random.default_rng(1))
        arguments = [np.append(x, pairs[0]), np.append(exponents, pairs[1])]
    got = inline(name, target=target)(*arguments)
    assert worst_error(got, exact(name, *arguments)) <= 4
    assert (bits(got) == bits(inline(name, target=target, lanes=1)(*arguments))).all()


@pytest.mark.parametrize("exponent", [-1, -0.5, 0.5, 1, 2, 3, 2.5])
def test_a_constant_power(exponent):
    x = sample()
    got = applying(lambda x: tirx.pow(x, tirx.const(exponent, "float32")))(x)
    assert worst_error(got, exact("pow", x, np.full_like(x, exponent))) <= 4


def test_round_results_are_exact():
    counts = np.arange(LANES, dtype=np.float32) % 11
    assert (inline("pow")(np.full_like(counts, 10), counts) == 10 ** counts.astype(int)).all()
    assert (inline("log2")(inline("exp2")(counts)) == counts).all()
    for name in ("exp", "cos"):
        assert (inline(name)(counts * 0) == 1).all()
    for name in ("erf", "tanh", "sigmoid"):
        assert (inline(name)(counts + 20) == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_function_takes_vectors_of_any_float(dtype):
    names = [*INLINE, *FROM_C, "rsqrt"]
    with np.errstate(over="ignore"):
        x = np.append(EDGES, np.linspace(-0.99, 0.99, LANES)).astype(dtype)

    def chosen(x, choice):
        value = tirx.exp10(x)
        for position, name in enumerate(names):
            value = tirx.Select(choice == position, getattr(tirx, name)(x), value)
        return value

    kernel = applying(chosen, count=2, dtype=dtype)
    for position, name in enumerate(names):
        assert worst_error(kernel(x, np.full_like(x, position)), exact(name, x)) <= 4, name
    assert worst_error(kernel(x, np.full_like(x, -1)), exact("pow", np.full_like(x, 10), x)) <= 4


def test_bfloat16_is_computed_in_float32():
    x = torch.tensor([1e-8, -0.3, 2, float("inf")] * 4, dtype=torch.bfloat16)
    for name in ("tanh", "erf"):
        assert torch.equal(
            inline(name, dtype="bfloat16")(x), getattr(torch, name)(x.double()).to(x)
        )


def test_as_written_they_are_the_c_librarys():
    x = te.placeholder(EDGES.shape)
    names = ["tanh", "sigmoid", "atanh"]
    outputs = te.compute(x.shape, lambda i: [getattr(tirx, name)(x[i]) for name in names])
    target = tvm.target.Target("llvm")
    with compiling("main", target):
        code = generate(
            tvm.IRModule({"main": named("main", [x, *outputs])}), target, schedule=False
        )
    results = [tvm.runtime.empty(EDGES.shape) for _ in names]
    code["main"](tvm.runtime.tensor(EDGES), *results)
    for name, result in zip(names, results, strict=True):
        assert worst_error(result.numpy(), exact(name, EDGES)) <= 4, name
    assert "tanhf" in code.inspect_source("ll")


@pytest.mark.parametrize("schedule", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_kernel_keeps_the_tanh_of_small_values(dtype, schedule):
    x = te.placeholder((size("n"),), dtype)
    tanh = dlhub.kernel(named("tanh", [x, topi.tanh(x)]), schedule=schedule)
    values = torch.tensor([1e-8, -1e-7, 1e-4, 0.3, -30, np.nan] * 7, dtype=getattr(torch, dtype))
    rtol = 4 * torch.finfo(values.dtype).eps
    wanted = values.double().tanh().to(values)
    torch.testing.assert_close(tanh(values), wanted, rtol=rtol, atol=0, equal_nan=True)


def test_a_loop_of_them_is_scheduled_as_vectors():
    x = te.placeholder((size("n"),))
    y = te.compute(x.shape, lambda i: sum(getattr(tirx, f)(x[i]) for f in INLINE), "y")
    kernel, values = dlhub.kernel(named("all", [x, y])), np.linspace(1, 3, 37, dtype=np.float32)
    assert "T.vectorized" in kernel.script(values)
    np.testing.assert_allclose(kernel(values), sum(exact(f, values) for f in INLINE), rtol=1e-6)


def test_a_models_constants_are_folded_with_them(tmp_path):
    constant, builder = np.float32([1e-8, -1e-20, 0.5]), relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType([3], "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            folded = relax.op.tanh(relax.const(constant))
            largest = relax.op.max(relax.const(np.float32([1, np.nan, 2])))
            results = builder.emit_output(relax.Tuple([x * folded, x * largest]))
        builder.emit_func_output(results)
    model = dlhub.model(builder.get())
    small, nan = model(np.ones(3, np.float32))
    assert worst_error(small, exact("tanh", constant)) <= 4
    assert np.isnan(nan).all()
    dlhub.save(tmp_path / "folded.so", {"model": model}, target="native")
    assert small.tobytes() in (tmp_path / "folded.so").read_bytes()


@pytest.mark.parametrize(
    ("options", "vector"),
    [
        ({"mtriple": "aarch64-linux-gnu"}, ".4s"),
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "x86-64"}, "xmm"),
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "x86-64-v3"}, "ymm"),
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}, "zmm"),
    ],
    ids=["neon", "sse2", "avx2", "avx512"],
)
def test_each_instruction_set_gets_vectors(options, vector):
    x = te.placeholder((LANES,))
    y = te.compute(x.shape, lambda i: sum(getattr(tirx, f)(x[i]) for f in INLINE), "y")
    schedule = tvm.s_tir.Schedule(named("main", [x, y]))
    schedule.vectorize(*schedule.get_loops(schedule.get_sblock("y")))
    target = tvm.target.Target({"kind": "llvm", **options})
    with compiling("main", target):
        assembly = generate(schedule.mod, target).inspect_source("s")
    assert vector in assembly
    assert not any(f"{name}f" in assembly.split() for name in set(INLINE) - {"sin", "cos"})
    assert not any(f"{name}f@" in assembly for name in set(INLINE) - {"sin", "cos"})
