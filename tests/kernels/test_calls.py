"""Calling a kernel: arguments, outputs, checks and the native path."""

import concurrent.futures
import ctypes
import functools
import itertools
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st

import dlhub
from dlhub._kernels.kernel import core_of
from support import dlpack, kernels
from support.arrays import FRAMEWORKS, aligned, assert_same, filled, framework_of, in_framework

X = np.float32([1, 2, 3])


@pytest.fixture(scope="module")
def add():
    return dlhub.kernel(kernels.add())


@pytest.fixture(scope="module")
def matmul():
    return dlhub.kernel(kernels.matmul())


def recorder(signature=None, **options):
    """A kernel that notes what it is passed."""
    calls = []
    function = tvm_ffi.convert_func(lambda *args: calls.append(args))
    return dlhub.kernel(function, signature, **options), calls


def on_both_paths(kernel):
    """The kernel as the plan calls it, and as users do once it is warm."""
    return kernel._call_planned, kernel


def python_frames(call):
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [f.f_code.co_name for f in frames if f.f_globals["__name__"].startswith("dlhub")]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_outputs_are_in_the_callers_framework(add, first, second):
    expected = second if first in ("numpy", "tvm") and second in ("torch", "jax") else first
    for call in on_both_paths(add):
        result = call(in_framework(first, X), in_framework(second, X))
        assert framework_of(result) == expected
        assert_same(result, X * 2)
        assert framework_of(call(X, in_framework(first, X), to=second)) == second


def test_ways_to_pass_arguments_and_outputs(add):
    for call in on_both_paths(add):
        z = np.zeros(3, "f")
        for args, named in [
            ((X, X, z), {}),
            ((X, X), {"out": z}),
            ((X, X), {"out": (z,)}),
            ((X,), {"z": z, "y": X}),
        ]:
            z[:] = 0
            assert call(*args, **named) is z
            assert z.tolist() == [2, 4, 6]
        assert call(y=X, x=X, out=None, to=torch).tolist() == [2, 4, 6]
        assert_same(call(X.__dlpack__(), dlhub.view(X)), X * 2)


def test_defaults_optionals_and_outputs_between_inputs():
    kernel, calls = recorder(
        "x: f32[n], out y: f32[n], alpha: f32 = 0.5, bias: f32[n] | None, out z: i32[], "
        "mode: str = 'a'"
    )
    y = aligned(3)
    for call in on_both_paths(kernel):
        assert [result.shape for result in call(X)] == [(3,), ()]
        assert (calls[-1][2:4], calls[-1][5]) == ((0.5, None), "a")
        call(X, 2, X, "b")
        assert (calls[-1][2], calls[-1][3].shape, calls[-1][5]) == (2.0, (3,), "b")
        assert call(X, y)[0] is y
        assert call(X, y, alpha=3)[0] is y
        assert calls[-1][2] == 3.0


@pytest.mark.parametrize(
    ("signature", "shapes", "expected"),
    [
        ("x: f32[2*n, _], out y: f32[n + 1]", [(6, 5)], (4,)),
        ("x: f32[n + m], w: f32[m], out y: f32[n, (n - 4)//2 + 3]", [(5,), (2,)], (3, 2)),
        ("x: T[*s], out y: T[*s]", [()], ()),
        ("x: T[b, *s, 2], out y: T[*s, b]", [(5, 3, 4, 2)], (3, 4, 5)),
        ("x: f32[m*n], w: f32[m], out y: f32[m, n]", [(12,), (3,)], (3, 4)),
    ],
)
def test_output_sizes_are_solved(signature, shapes, expected):
    kernel, _ = recorder(signature)
    arguments = [aligned(shape) for shape in shapes]
    assert [call(*arguments).shape for call in on_both_paths(kernel)] == [expected] * 2
    assert python_frames(lambda: kernel(*arguments)) == []


def test_an_integer_parameter_is_a_size():
    kernel, _ = recorder("n: int64, out y: f32[2*n]")
    for call in on_both_paths(kernel):
        assert (type(call(3)), call(3).shape, call(0, to="torch").shape) == (np.ndarray, (6,), (0,))
        with pytest.raises(dlhub.ArgumentError, match="no shape for these inputs"):
            call(-1)
        with pytest.raises(dlhub.ExchangeError, match=r"y needs \d+ bytes, past the limit"):
            call(2**50)
        with pytest.raises(dlhub.ExchangeError, match=r"y .*overflows"):
            call(2**61)
        with pytest.raises(dlhub.ArgumentError, match=r"fewer than 2\*\*63 elements, got \d+$"):
            call(2**62)


@functools.cache
def fuzzed_kernel(signature):
    return recorder(signature)[0]


@settings(max_examples=1000)
@given(
    st.lists(
        st.sampled_from(["n", "m", "2", "_", "2*n", "n + m", "n - 1", "n//2", "m//n", "n*m", "*s"]),
        min_size=4,
        max_size=4,
    ),
    st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=3), min_size=2, max_size=2),
)
def test_the_native_call_and_the_plan_agree(sizes, shapes):
    first = ", ".join(dict.fromkeys(sizes[:2]))
    kernel = fuzzed_kernel(f"x: f32[{first}], w: f32[{sizes[2]}], out y: f32[{sizes[3]}]")
    core_of(kernel).build_for(dlhub.Device("cpu"))

    def outcome(call):
        try:
            return call(aligned(shapes[0][:2]), aligned(shapes[1][:1])).shape
        except dlhub.ArgumentError as error:
            return str(error)

    assert outcome(kernel) == outcome(kernel._call_planned)


def test_the_message_of_a_mismatch(matmul):
    with pytest.raises(dlhub.ArgumentError) as caught:
        matmul(aligned((16, 64)), aligned((32, 8)))
    assert str(caught.value).startswith(
        "matmul: b must be float32[k=64, n], got float32[32, 8] "
        "(k=64 comes from a: float32[16, 64])"
    )


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        (
            (X, X.astype("f8")),
            {},
            r"y must be float32\[n=3\], got float64\[3\].*cast it to float32",
        ),
        ((X, X[None]), {}, r"y must be float32\[n=3\], got float32\[1, 3\].*rank 1"),
        ((X, X[:2]), {}, r"y must be float32\[n=3\], got float32\[2\]"),
        ((X, [1.0, 2, 3]), {}, r"y must be float32\[n\], got list. Pass an array"),
        ((X, None), {}, "y must be.*got None"),
        ((X,), {}, "y is missing.*Call it as add"),
        ((X, X, X, X), {}, "takes 2 arguments, or 3 with its outputs, got 4"),
        ((X, X), {"yy": X}, "no parameter 'yy'. Did you mean 'y'"),
        ((X, X), {"x": X}, "given twice"),
        ((X, X), {"to": "tensorflow"}, "to must be one of"),
        ((X, X), {"copy": "yes"}, "copy must be"),
        ((X, X), {"stream": 1.5}, "stream must be"),
    ],
)
def test_a_refused_call_names_the_cause_and_writes_nothing(add, args, named, message):
    z = np.zeros(3, "f")
    add(X, X)
    with pytest.raises(dlhub.ArgumentError, match=message):
        add(*args, **named, **({"out": z} if len(args) == 2 else {}))
    assert not z.any()


def test_wrong_outputs(add):
    with pytest.raises(dlhub.ArgumentError, match=r"z must be float32\[n=3\], got float32\[4\]"):
        add(X, X, aligned(4))
    with pytest.raises(dlhub.ArgumentError, match="out must hold 1 arrays, got 2"):
        add(X, X, out=(aligned(3), aligned(3)))
    with pytest.raises(dlhub.ArgumentError, match=r"no input fixes m\. Allocate it"):
        recorder("x: f32[n], out y: f32[m]")[0](X)
    with pytest.raises(dlhub.ArgumentError, match=r"y must be T=float32\[\], got int8\[\]"):
        recorder("x: T[], y: T[]")[0](np.float32(1), np.int8(1))
    with pytest.raises(dlhub.ArgumentError, match="No whole n"):
        recorder("x: f32[2*n]")[0](X)


@pytest.mark.parametrize(
    ("dtype", "accepted", "refused"),
    [
        (
            "int32",
            [2**31 - 1, -(2**31), np.int64(5), np.array(5), torch.tensor(5)],
            [2**32 + 5, 2**31, 1.0, True, "1", None, X],
        ),
        ("uint8", [0, 255], [-1, 256, np.int16(256)]),
        ("int64", [2**63 - 1, -(2**63)], [2**63, -(2**63) - 1, 10**400]),
        ("float32", [1, 0.5, np.float16(2), -np.inf, jnp.float32(2)], [1e39, 10**400, 1j, True]),
        ("float16", [65504.0], [1e5]),
        ("bool", [True, np.False_], [1, 0.0]),
        ("str", ["text", "a\0b", "é"], [b"text", 1]),
    ],
)
def test_scalars_are_checked_and_never_cast(dtype, accepted, refused):
    kernel, calls = recorder(f"value: {dtype}")
    for call in on_both_paths(kernel):
        for value in accepted:
            call(value)
            assert calls.pop() == (value,)
        for value in refused:
            with pytest.raises(dlhub.ArgumentError, match=f"value must be.*{dtype}"):
                call(value)
    assert not calls


def test_the_top_of_uint64_reaches_the_kernel():
    store = dlhub.kernel(
        kernels.script("""
@T.prim_func(s_tir=True)
def store(value: T.uint64, y: T.Buffer((1,), "uint64")):
    y[0] = value
""")
    )
    assert [store(2**64 - 1)[0] for _ in range(2)] == [2**64 - 1] * 2


def test_sources_of_compiled_functions():
    executable = tvm.compile(kernels.add(), "llvm")
    tvm_ffi.register_global_func("test.add", executable["add"], override=True)
    signature = "x: f32[n], y: f32[n], out z: f32[n]"
    for source in (executable, executable["add"], "test.add", dlhub.kernel("test.add")):
        assert dlhub.kernel(source, signature)(X[::-1], X).tolist() == [4, 4, 4]
    marked = dlhub.kernel(executable, "x: f32[n], y: f32[n], z: f32[n]", outputs="z")
    assert marked.signature == dlhub.kernel(kernels.add()).signature


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((print,), {}, "source must be a function of te tensors.*dlhub.bridge"),
        (("ffi.Aray",), {}, "no global function named 'ffi.Aray'. Did you mean 'ffi.Array'"),
        (("ffi.Array", 3), {}, "signature must be a str"),
        (("ffi.Array",), {"outputs": ["y"]}, "must hold positions"),
        (("ffi.Array",), {"outputs": [1.5]}, "names or positions, got float"),
        (("ffi.Array", "x: f32[n]"), {"outputs": "y"}, "must name array parameters"),
        (("ffi.Array",), {"target": "llvm"}, "compiled already"),
        (("ffi.Array",), {"align": 3}, "power of two"),
    ],
)
def test_bad_sources(args, named, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.kernel(*args, **named)


def test_a_kernels_writes_cannot_be_talked_away(add):
    with pytest.raises(dlhub.ArgumentError, match="must agree"):
        dlhub.kernel(add, "x: f32[n], y: f32[n], z: f32[n]")


def test_results_are_converted_back():
    gather = dlhub.kernel("ffi.Array", outputs=[])
    for call in on_both_paths(gather):
        tensor, (nested, text), number = call(torch.ones(2), [X, "s"], 3)
        assert (framework_of(tensor), framework_of(nested), text, number) == (
            "torch",
            "torch",
            "s",
            3,
        )
        assert isinstance(call(1, 2), tvm_ffi.Array)
    echo = dlhub.kernel(tvm_ffi.convert_func(lambda x: x), "x: any")
    frozen = jnp.ones(3)
    for call in on_both_paths(echo):
        assert call({"a": X}, to="jax")["a"].tolist() == X.tolist()
        assert not call(frozen, to="numpy").flags.writeable
        call(frozen, to="torch").zero_()
        assert frozen.tolist() == [1, 1, 1]
        for value in (None, True, 7, 0.5, "s", b"b", tvm_ffi.float32, tvm_ffi.Shape((1, 2))):
            assert call(value) == value
        assert call(ctypes.c_void_p(16)).value == 16


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_call_with_several_results_runs_no_python(framework):
    gather = dlhub.kernel("ffi.Array", outputs=[])
    x, y = (dlhub.convert(filled(each), framework) for each in (X, X[:2]))
    for call in on_both_paths(gather):
        results = call(x, y)
        assert type(results) is tuple
        assert [framework_of(each) for each in results] == [framework] * 2
        assert_same(results[0], X)
        assert_same(results[1], X[:2])
    assert python_frames(lambda: gather(x, y)) == []


def test_one_of_several_results_stays_read_only():
    gather, frozen = dlhub.kernel("ffi.Array", outputs=[]), jnp.ones(3)
    for call in on_both_paths(gather):
        assert [each.flags.writeable for each in call(filled(X), frozen, to="numpy")] == [1, 0]
        call(filled(X), frozen, to="torch")[1].zero_()
        assert frozen.tolist() == [1, 1, 1]


def test_an_error_inside_a_kernel_keeps_its_type():
    def fail():
        raise IndexError("inside")

    for call in on_both_paths(dlhub.kernel(tvm_ffi.convert_func(fail))):
        with pytest.raises(IndexError, match="inside"):
            call()


def test_empty_arrays(add, matmul):
    for framework in FRAMEWORKS:
        empty = in_framework(framework, aligned(0))
        assert tuple(add(empty, empty).shape) == (0,)
    compiled = dlhub.kernel(kernels.compiled(kernels.matmul()), matmul.signature)
    for kernel in (matmul, compiled):
        np.full((3, 2), np.nan, "f")
        assert kernel(aligned((3, 0)), aligned((0, 2))).tolist() == [[0, 0]] * 3
    assert not matmul(aligned((3, 0)), aligned((0, 2)), np.ones((3, 2), "f")).any()


def test_32_bit_sizes_refuse_an_array_that_would_overflow_them():
    n = tvm.te.var("n", "int32")
    x = tvm.te.placeholder((n,), "uint8", "x")
    last = dlhub.kernel(kernels.named("last", [x, tvm.te.compute((), lambda: x[n - 1], "y")]))
    assert last(np.uint8([1, 2])) == 2
    with pytest.raises(dlhub.ArgumentError, match=r"x must span fewer than 2\*\*31.*int64"):
        last(np.zeros(2**31, np.uint8))


def test_more_than_2_to_the_31_elements():
    n = kernels.size("n")
    x = tvm.te.placeholder((n,), "uint8", "x")
    last = dlhub.kernel(kernels.named("last", [x, tvm.te.compute((), lambda: x[n - 1], "y")]))
    huge = np.zeros(2**32 + 8, np.uint8)
    huge[-1] = 7
    assert [call(huge) for call in on_both_paths(last)] == [7, 7]


def test_other_devices_are_refused_by_name(add):
    rocm = dlpack.Producer(aligned(3), (3,), data=0x10000, device_type=10)
    with pytest.raises(dlhub.ExchangeError, match="y must be on cpu like x, got one on rocm:0"):
        add(X, rocm)
    with pytest.raises(dlhub.ExchangeError, match="got arrays on rocm:0"):
        add(rocm, rocm)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_call_whose_arguments_fit_runs_no_python(framework, dtype):
    signature = f"x: {dtype}[n], y: {dtype}[n], out z: {dtype}[n]"
    x, z = dlhub.convert(filled(X, dtype), framework), aligned(3, dtype)
    view = dlhub.view(x)
    for add in (
        dlhub.kernel(kernels.add(dtype)),
        dlhub.kernel(kernels.compiled(kernels.add(dtype)), signature),
    ):
        add(x, x, z)
        for args, named in [((x, x, z), {}), ((x, view), {}), ((x,), {"y": x, "to": "numpy"})]:
            assert python_frames(functools.partial(add, *args, **named)) == []
        assert python_frames(functools.partial(add._call_planned, x, x))


def test_the_gil_is_released_while_a_kernel_runs():
    wait = dlhub.kernel(
        kernels.script("""
@T.prim_func(s_tir=True)
def wait(flags: T.Buffer((2,), "int32")):
    flags[0] = flags[0] + 1
    while flags[1] == 0:
        T.evaluate(T.call_extern("int32", "sched_yield"))
""")
    )
    flags = np.int32([0, 1])
    wait(flags)
    flags[:] = 0
    thread = threading.Thread(target=wait, args=(flags,))
    thread.start()
    while not flags[0]:
        pass
    flags[1] = 1
    thread.join()
    assert flags[0] == 1


def test_many_threads_share_one_kernel_and_its_first_compilation(monkeypatch):
    add, barrier, builds = dlhub.kernel(kernels.add()), threading.Barrier(8), []
    build = core_of(add).program.build
    monkeypatch.setattr(
        core_of(add).program, "build", lambda device: builds.append(device) or build(device)
    )

    def work(seed):
        x = in_framework(FRAMEWORKS[seed % 4], X * seed)
        barrier.wait()
        for _ in range(200):
            assert_same(add(x, X[::-1]), X * seed + X[::-1])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(builds) == 1
