"""Arguments that a kernel can't take as they lie."""

import ctypes
import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm_ffi
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dlhub
from dlhub._arrays import overlaps
from support import arrays, dlpack, kernels
from support.arrays import FRAMEWORKS, LAYOUTS, address, aligned, assert_same, filled, make
from support.processes import run_python

OVERLAPPING = ("broadcast", "windows")


@functools.cache
def identity(dtype, rank):
    return dlhub.kernel(kernels.identity(dtype, rank))


def python_kernel(function, signature=None, **options):
    """Like a C++ function, it ignores strides. It sees flat arrays at its arguments' addresses."""

    def flat(tensor):
        size = tensor.numel() * np.dtype(arrays.values(tensor).dtype).itemsize
        raw = np.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr()), "u1")
        return raw.view(arrays.values(tensor).dtype)

    def call(*args):
        function(*(list(map(flat, a)) if isinstance(a, tvm_ffi.Array) else flat(a) for a in args))

    return dlhub.kernel(tvm_ffi.convert_func(call), signature, **options)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float32", "uint8", "bfloat16", "bool"])
def test_every_layout_as_an_input_and_as_an_output(framework, dtype):
    for layout in LAYOUTS:
        if not arrays.can_make(framework, layout, dtype):
            continue
        array, expected = make(framework, layout, dtype)
        kernel = identity(dtype, expected.ndim)
        for call in (kernel._call_planned, kernel):
            assert_same(call(array), expected)
            if framework == "jax" or layout in OVERLAPPING:
                with pytest.raises(dlhub.ExchangeError, match="y must be writable"):
                    call(expected, array)
                continue
            for wanted in (np.zeros_like(expected), expected):
                assert call(wanted, array) is array
                assert_same(array, wanted)


@settings(max_examples=600)
@given(
    framework=st.sampled_from(FRAMEWORKS),
    layout=st.sampled_from([name for name in LAYOUTS if name != "empty"]),
    dtype=st.sampled_from(arrays.DTYPES),
    modifiers=st.sampled_from(["", "strided", "pitched", "inout", "inout strided"]),
    align=st.sampled_from([None, 1, 16]),
    natively=st.booleans(),
)
def test_explain_says_what_really_happens(framework, layout, dtype, modifiers, align, natively):
    written = "inout" in modifiers
    assume(arrays.can_make(framework, layout, dtype))
    assume(not written or (framework != "jax" and layout not in OVERLAPPING))
    (array, expected), seen = make(framework, layout, dtype), []

    def look(tensor):
        seen.append((tensor.data_ptr(), tensor.strides, tensor.is_contiguous()))
        assert_same(tensor, expected)

    kernel = dlhub.kernel(tvm_ffi.convert_func(look), f"{modifiers} x: T[*s]", align=align)
    plan = kernel.explain(array)
    assert not seen
    (kernel if natively else kernel._call_planned)(array)

    pointer, strides, contiguous = seen[0]
    assert plan.copies == (pointer != address(array))
    assert plan.bytes_copied == expected.nbytes * plan.copies * (1 + written)
    assert pointer % (align or 64) == 0
    assert contiguous or "strided" in modifiers or ("pitched" in modifiers and strides[-1] == 1)
    if plan.copies:
        with pytest.raises(dlhub.ExchangeError, match="must be copied, but copy=False"):
            kernel(array, copy=False)


def test_ordinary_slices_need_no_copy_and_do_not_crash():
    add = dlhub.kernel(kernels.add(), copy=False)
    compiled = dlhub.kernel(kernels.compiled(kernels.add()), add.signature)
    frozen = np.ones(1 << 20, "f")
    frozen.flags.writeable = False
    for x in (torch.arange(5.0)[1:], frozen):
        assert_same(add(x, x), arrays.values(x) * 2)
        assert_same(compiled(x, x), arrays.values(x) * 2)
    with pytest.raises(dlhub.ExchangeError, match=r"add: x \(.*strided readonly\) must be copied"):
        add(frozen[::2], frozen[::2])
    assert add(frozen[::2], frozen[::2], copy=True)[0] == 2


@pytest.mark.parametrize("size", [4, 1 << 17])
@pytest.mark.parametrize("access", ["out", "inout"])
def test_write_back_keeps_what_the_kernel_left_alone(size, access):
    kernel = python_kernel(lambda y: y.__setitem__(0, -1), f"{access} y: f32[n]")
    for _ in range(2):
        whole = np.arange(2 * size, dtype="f")
        kernel(whole[::2])
        assert_same(whole, np.float32([-1, *range(1, 2 * size)]))


def test_a_failing_kernel_leaves_a_staged_output_as_it_was():
    def scribble(y):
        y[:] = 9
        raise ValueError("halfway")

    kernel, whole = python_kernel(scribble, "out y: f32[n]"), aligned(4)
    for _ in range(2):
        with pytest.raises(ValueError, match="halfway"):
            kernel(whole[::2])
    assert not whole.any()


@pytest.mark.parametrize("size", [4, 300])
def test_an_input_that_overlaps_an_output_is_staged(size):
    matmul = dlhub.kernel(kernels.matmul())
    for passed in (lambda a: a, torch.from_numpy, lambda a: a.T, lambda a: dlhub.convert(a, "jax")):
        a = filled(np.arange(size * size).reshape(size, size) % 5)
        expected = arrays.values(passed(a)) @ a
        matmul(passed(a), a, a)
        assert_same(a, expected)


def test_overlap_is_judged_by_element():
    shift = identity("float32", 1)
    x = np.arange(6, dtype="f")
    for _ in range(2):
        shift(x[:-1], x[1:])
    assert x.tolist() == [0, 0, 0, 1, 2, 3]
    strided = dlhub.kernel(kernels.identity("float32", 1), strided=True, copy=False)
    strided(x[1::2], x[::2])
    assert x.tolist() == [0, 0, 1, 1, 3, 3]
    with pytest.raises(dlhub.ExchangeError, match="overlaps the output y"):
        strided(x[::-1], x)


def test_outputs_must_not_overlap_each_other():
    kernel, x = python_kernel(lambda *_: None, "out a: f32[n], inout b: f32[n]"), aligned(32)
    kernel(x[:16], x[16:])
    kernel(x[::2], x[1::2])
    with pytest.raises(dlhub.ExchangeError, match="a and b are both written, and overlap"):
        kernel(x[:17], torch.from_numpy(x)[15:])


def test_an_output_that_only_looks_self_overlapping_is_accepted():
    whole = aligned(12)
    identity("float32", 2)(
        np.ones((3, 2), "f"), np.lib.stride_tricks.as_strided(whole, (3, 2), (8, 12))
    )
    assert whole.nonzero()[0].tolist() == [0, 2, 3, 4, 5, 7]


def test_a_large_copy_warns_once_for_each_parameter():
    add, large = dlhub.kernel(kernels.add()), np.ones((4 << 20) + 1, "f")
    add(large[::-1], large, copy=True)
    add(large[:0:-1], large[1:])
    with pytest.warns(dlhub.CopyWarning, match=r"add: x is staged.*16 MiB.*contiguous") as caught:
        add(large[::-1], large)
    assert [warning.filename for warning in caught] == [__file__]
    add(large[::-1], large)
    with pytest.warns(dlhub.CopyWarning, match="add: y"):
        add(large, large[::-1])


def test_with_no_signature_every_array_may_be_written():
    add = dlhub.kernel(kernels.compiled(kernels.add()))
    for call in (add._call_planned, add):
        z = aligned(6, offset=4)
        assert call(jnp.ones(3), np.broadcast_to(np.float32(2), 3), z[::2]) is None
        assert z.tolist() == [3, 0] * 3
        frozen = jnp.zeros(3)
        with pytest.raises(
            dlhub.ExchangeError, match="argument 2 is read-only, and the kernel wrote"
        ):
            call(z[::2], z[::2], frozen)
        assert not frozen.any()


def test_with_no_signature_an_untouched_alias_does_not_undo_a_write():
    double = python_kernel(lambda y, x: np.multiply(x, 2, out=y))
    x = filled([1, 2], offset=4)
    double(x, x), double(x, x)
    assert x.tolist() == [4, 8]


def test_outputs_names_the_written_positions():
    add, x = dlhub.kernel(kernels.compiled(kernels.add()), outputs=[2], copy=False), jnp.ones(3)
    for call in (add._call_planned, add):
        z = torch.zeros(3)
        call(x, x, z)
        assert (z.tolist(), z._version) == ([2, 2, 2], 1)
        with pytest.raises(dlhub.ExchangeError, match="argument 2 must be writable"):
            call(x, x, x)
        with pytest.raises(dlhub.ArgumentError, match="writes argument 2, got only 2"):
            call(x, x)
        with pytest.raises(dlhub.ArgumentError, match="has no signature"):
            call(x, x, out=z)


def test_arrays_inside_lists_are_staged_and_written_back():
    total = python_kernel(lambda parts: np.add(parts[0], parts[1], out=parts[2]))
    z = torch.zeros(3, 2)
    total([np.float32([1, 2, 3])[::-1], jnp.ones(3), z[:, 1]])
    assert z.tolist() == [[0, 4], [0, 3], [0, 2]]


def test_vector_lanes_come_from_and_go_to_a_trailing_axis():
    kernel, x = identity("float32x4", 1), filled(np.arange(24).reshape(6, 4))
    for source, target in itertools.product([x, x[::-1], x[:, ::-1]], ["numpy", "torch", "jax"]):
        assert_same(kernel(source, to=target), source)
    out = np.zeros((4, 6), "f")
    kernel(dlpack.Producer(x, (6,), None, (2, 32, 4)), out.T)
    assert_same(out.T, x)
    with pytest.raises(dlhub.ArgumentError, match=r"float32x4\[n0\], got float32\[6, 3\]"):
        kernel(x[:, :3])


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
def test_4_bit_arrays_are_packed_for_the_kernel_and_unpacked_after(dtype):
    seen = []

    def copy(x, y):
        seen.append(ctypes.string_at(x.data_ptr(), 2))
        ctypes.memmove(y.data_ptr(), x.data_ptr(), 2)

    kernel = dlhub.kernel(tvm_ffi.convert_func(copy), f"x: {dtype}[n], out y: {dtype}[n]")
    x = np.uint8([1, 14, 3, 4]).view(dtype)
    for source in (x, jnp.array(x)):
        assert_same(kernel(source), x)
    assert_same(kernel(x, np.zeros(8, dtype)[::2]), x)
    if dtype == "float4_e2m1fn":
        pairs = torch.tensor([0xE1, 0x43], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        assert kernel(pairs).view(torch.uint8).tolist() == [0xE1, 0x43]
    assert set(seen) == {b"\xe1\x43"}


@pytest.mark.slow
def test_staging_needs_no_more_memory_than_the_staged_arrays():
    growth = run_python(r"""
        import re, numpy as np, tvm_ffi, dlhub
        kernel = dlhub.kernel(tvm_ffi.convert_func(lambda x: None), "inout x: f32[m, n]", copy=True)
        kernel(np.ones((9, 9), "f").T)
        x = np.ones((10 << 10, 16 << 10), "f")
        peak = lambda: int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) << 10
        before = peak()
        kernel(x.T), kernel(x.view(">f4").T)
        print((peak() - before) / x.nbytes)
    """)
    assert 0.9 < float(growth) < 1.05


def test_a_long_list_of_written_arrays_is_not_compared_in_pairs(monkeypatch):
    compared, overlap = [], overlaps.overlap
    monkeypatch.setattr(overlaps, "overlap", lambda *pair: compared.append(1) or overlap(*pair))

    def fill(sources, places):
        for source, place in zip(sources, places, strict=True):
            np.copyto(dlhub.convert(place, "numpy"), dlhub.convert(source, "numpy"))

    kernel = dlhub.kernel(tvm_ffi.convert_func(fill), outputs=[1])
    sources, places = aligned((2000, 16)), aligned((2000, 16))
    sources[:] = 1
    kernel(list(sources), list(places))
    assert (places == 1).all()
    assert len(compared) <= 2000
    with pytest.raises(dlhub.ExchangeError, match=r"\[0\] and .*\[2000\] are both written"):
        kernel([], [*places, places[0]])
