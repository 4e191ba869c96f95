"""What a compiled PrimFunc can take, on the CPU and as CUDA source."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, topi
from tvm.runtime import tensor
from tvm.script import tirx as T

import dlhub
from dlhub._base.devices import CPU
from dlhub._compiler.compile import compiled
from dlhub._compiler.cuda import device_code
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.read import read
from dlhub._compiler.targets import CompileTarget
from dlhub._kernels.kernel import core_of
from dlhub._kernels.program import ELEMENT_ALIGNMENT


def program_of(function, outputs=None, **options):
    return read(function, CompileOptions.parse(**options), outputs=outputs)[0]


def applying(operator, shape=None):
    source = te.placeholder(shape or (te.var("n"), te.var("m")), name="A")
    return te.create_prim_func([source, operator(source)])


def vectorized():
    schedule = s_tir.Schedule(applying(lambda a: a + 1.0, (64, 64)))
    (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
    schedule.vectorize(schedule.split(schedule.get_loops(block)[1], [None, 16])[1])
    return schedule.mod


@T.prim_func(s_tir=True)
def through_a_view(A: T.Buffer((64, 64), "float32"), B: T.Buffer((64, 64), "float32")):
    source = T.decl_buffer((4096,), "float32", data=A.data)
    result = T.decl_buffer((4096,), "float32", data=B.data)
    for i in range(256):
        for j in T.vectorized(16):
            result[i * 16 + j] = source[i * 16 + j] + 1.0


@T.prim_func
def without_blocks(A: T.Buffer((64, 64), "float32"), B: T.Buffer((64, 64), "float32")):
    for i, j in T.grid(64, 64):
        B[i, j] = A[i, j] + 1.0


@pytest.mark.parametrize("function", [vectorized(), through_a_view, without_blocks], ids="vab")
def test_the_cpu_needs_only_element_alignment(function):
    build = program_of(function).build(CPU)
    assert (build.align, build.generated, build.filled) == (ELEMENT_ALIGNMENT, True, {1})
    for offset in (1, 2, 3):
        a, b = (np.arange(4100, dtype=np.float32)[offset:][:4096].reshape(64, 64) for _ in "ab")
        build.function(a, b)
        np.testing.assert_array_equal(b, a + 1)


def test_align_is_what_it_compiles_for():
    assert program_of(vectorized(), align=128).build(CPU).align == 128


def test_strided_takes_any_strides():
    a, b = np.arange(8192, dtype=np.float32).reshape(64, 128)[::-1, ::2], np.zeros((64, 64), "f").T
    program_of(vectorized(), strided=True).build(CPU).function(a, b)
    np.testing.assert_array_equal(b, a + 1)


def test_a_buffer_seen_through_another_shape_stays_packed():
    assert "strided" not in str(read(through_a_view, CompileOptions(strided=True))[1])


@pytest.mark.parametrize(
    ("operator", "expected"),
    [(topi.sum, 0), (topi.prod, 1), (lambda a, axis: topi.sum(a, axis) + 5.0, 5)],
)
def test_an_empty_reduction_gives_its_initial_value(operator, expected):
    build = program_of(applying(lambda a: operator(a, 1))).build(CPU)
    result = tensor(np.full(3, np.nan, np.float32))
    build.function(tensor(np.zeros((3, 0), np.float32)), result)
    assert (result.numpy().tolist(), build.nonempty) == ([expected] * 3, ())


def test_a_reduction_that_cannot_be_decomposed_refuses_to_be_empty():
    @T.prim_func(s_tir=True)
    def tail_sum(a: T.handle, B: T.Buffer((2,), "float32")):
        n = T.int32()
        A = T.match_buffer(a, (n,), "float32")
        for k in range(n - 1):
            with T.sblock("sum"):
                vk = T.axis.reduce(n - 1, k)
                with T.init():
                    B[0] = 0.0
                B[0] = B[0] + A[vk + 1]
            B[1] = 7.0

    run, result = program_of(tail_sum).build(CPU).function, np.zeros(2, np.float32)
    run(np.ones(4, np.float32), result)
    assert result.tolist() == [3, 7]
    with pytest.raises(dlhub.ArgumentError, match="reduces over n - 1 elements"):
        run(np.ones(1, np.float32), result)


@pytest.mark.parametrize(("dtype", "bits"), [("int32", 32), ("int64", 64)])
def test_the_width_of_indices(dtype, bits):
    assert program_of(applying(topi.exp, (te.var("n", dtype),))).build(CPU).index_bits == bits


def test_threads_compile_at_once():
    def run(step):
        a, b = np.ones(5, np.float32), np.zeros(5, np.float32)
        program_of(applying(lambda x: x + float(step), (te.var("n"),))).build(CPU).function(a, b)
        return b[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(range(1, 9))


def test_a_failure_to_compile_is_an_error_of_dlhubs():
    @T.prim_func(s_tir=True)
    def broken(A: T.Buffer((4,), "float32")):
        for i in range(4):
            A[i] = T.call_llvm_pure_intrin("float32", "llvm.bswap", A[i], A[i])

    with pytest.raises(dlhub.Error, match="broken: TVM can't compile it for llvm"):
        program_of(broken).build(CPU)


def test_a_c_function_must_exist():
    def calling(name):
        return applying(
            lambda a: te.compute((1,), lambda i: T.call_extern("float32", name, a[i])), (1,)
        )

    result = np.zeros(1, np.float32)
    program_of(calling("cbrtf")).build(CPU).function(np.float32([27]), result)
    assert result == 3
    with pytest.raises(dlhub.Error, match="calls the C function no_such_function"):
        program_of(calling("no_such_function")).build(CPU)


def test_code_for_another_cpu_is_refused():
    target = {"kind": "llvm", "mtriple": "riscv64-linux-gnu"}
    with pytest.raises(dlhub.Error, match="can't run on this CPU"):
        program_of(vectorized(), target=target).build(CPU)


def for_cuda(function, **options):
    """The CUDA source that reaches the compiler, and the build."""
    program, target = program_of(function, **options), CompileTarget("cuda").for_gpu("sm_80")
    spy = mock.patch.object(device_code, "compile_source", wraps=device_code.compile_source)
    with spy as compile_source:
        code, _ = compiled(program.job(target, "k"))
    return compile_source.call_args and compile_source.call_args.args[0], code.build


def gpu_copy(lanes):
    @T.prim_func(s_tir=True)
    def copy(a: T.handle, b: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n, lanes), "float32")
        B = T.match_buffer(b, (n, lanes), "float32")
        for i in T.thread_binding(n, "blockIdx.x"):
            for j in T.vectorized(lanes):
                B[i, j] = A[i, j]

    return copy


def test_an_unscheduled_function_gets_device_code():
    source, build = for_cuda(applying(topi.exp))
    assert "__global__" in source
    assert (build.align, build.pooled, build.nonempty) == (ELEMENT_ALIGNMENT, False, ())


def test_cuda_lists_the_axes_that_must_not_be_empty():
    assert for_cuda(applying(lambda a: topi.argmax(a, 1)))[1].nonempty == ((0, 1),)
    assert for_cuda(applying(lambda a: topi.sum(a, 1)))[1].nonempty == ()
    assert for_cuda(applying(topi.nn.softmax))[1].nonempty == ()


def test_cuda_scratch_memory_comes_from_the_caller():
    _, build = for_cuda(applying(lambda a: topi.transpose(topi.sum(a, 1, True) * a + topi.sum(a))))
    assert (build.takes_scratch, build.pooled) == (True, False)


def test_vector_loads_keep_their_alignment():
    source, build = for_cuda(gpu_copy(4))
    assert "float4" in source
    assert build.align >= 16
    source, build = for_cuda(gpu_copy(4), strided=True)
    assert "float4" not in source


def test_a_gpu_schedule_runs_only_on_cuda():
    assert program_of(gpu_copy(4)).devices == {"cuda"}
    assert program_of(vectorized()).devices == {"cpu", "cuda"}
    assert program_of(vectorized(), target=tvm.target.Target("llvm")).devices == {"cpu"}
    with pytest.raises(dlhub.ArgumentError, match="bound to GPU threads"):
        program_of(gpu_copy(4), target="cpu")


@T.prim_func(s_tir=True)
def half_on_the_host(A: T.Buffer((8,), "float32")):
    for i in T.thread_binding(4, "threadIdx.x"):
        A[i] = 0.0
    for i in range(4, 8):
        A[i] = 0.0


@T.prim_func(s_tir=True)
def asserting(A: T.Buffer((8,), "float32")):
    for i in range(8):
        assert A[i] > 0, "positive"
        A[i] = 0.0


def packed():
    return applying(lambda a: te.extern(a.shape, [a], lambda i, o: T.call_packed("f", *i, *o)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (half_on_the_host, "must be bound to GPU threads"),
        (asserting, "asserts or returns among its accesses"),
        (packed(), "calls a packed function"),
    ],
    ids="hap",
)
def test_what_would_read_device_memory_on_the_host_is_refused(function, message):
    with pytest.raises(dlhub.Error, match=message):
        for_cuda(function, outputs=(len(function.params) - 1,))


SIZES = {"constant": lambda: 3, "int32": lambda: te.var("n"), "int64": lambda: te.var("n", "int64")}


@pytest.mark.parametrize("kinds", list(itertools.product(SIZES, repeat=2)), ids="-".join)
@pytest.mark.parametrize("middle", ["constant", "int64"])
def test_strides_suit_any_mix_of_size_types(kinds, middle):
    shape = [SIZES[kind]() for kind in (kinds[0], middle, kinds[1])]
    kernel = dlhub.kernel(applying(lambda a: a + 1.0, shape), strided=True, copy=False)
    x = np.arange(54, dtype=np.float32).reshape(3, 3, 6)[::-1, :, ::2].T
    np.testing.assert_array_equal(kernel(x), x + 1)
    assert core_of(kernel).program.build(CPU).index_bits == (32 if "int32" in kinds else 64)


@pytest.mark.parametrize("strided", [False, True])
def test_constant_sizes_leave_an_int64_kernel_unlimited(strided):
    x = te.placeholder((te.var("n", "int64"), 4), "uint8")
    last = te.compute((4,), lambda i: x[x.shape[0] - 1, i])
    huge = np.zeros((2**29 + 1, 4), np.uint8)
    huge[-1] = [1, 2, 3, 4]
    kernel = dlhub.kernel(te.create_prim_func([x, last]), strided=strided, copy=False)
    assert kernel(huge).tolist() == [1, 2, 3, 4]
