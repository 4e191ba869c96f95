"""`dtype=` on the device: the host's values and refusals, with no trip through the host."""

import itertools
import os
import subprocess

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu
from stand_in.frameworks import Interface, cupys, jaxlike, plain, torchlike

import dlhub
from dlhub._arrays import device_casts
from dlhub._arrays.cast_code import CastForm, Storage, cast_code
from dlhub._arrays.casts import kind_of
from dlhub._arrays.registry import framework_named
from dlhub._arrays.view import redescribe
from dlhub._base.dtypes import SCALARS, DType
from support.cast_values import assert_same_bits, edges

GRID = np.arange(48, dtype=np.int32).reshape(6, 8)
DTYPES = [name for name in SCALARS if framework_named("numpy").adapter.supports(DType(name))]
# These take every branch of the generated code. With DLHUB_ALL_CASTS=1, every pair is tried.
TYPICAL = ("bool", "int4", "int32", "uint64", "float6_e2m3fn", "float8_e8m0fnu", "bfloat16")
TYPICAL += ("float16", "float32", "float64", "complex64", "complex32")


def pairs(given):
    return [
        wanted
        for wanted in DTYPES
        if wanted != given
        and kind_of(DType(wanted)) >= kind_of(DType(given))
        and (os.getenv("DLHUB_ALL_CASTS") or given in TYPICAL or wanted in ("int16", "complex128"))
    ]


def on_device(values):
    return dlhub.convert(values, "tvm", device="cuda")


def trips(log):
    return log.host_waits + log.of("cuMemcpyAsync")


@pytest.fixture(autouse=True)
def _apart():
    with torchlike.on(gpu.Stream()), cupys.on(gpu.Stream()), plain.on(gpu.Stream()):
        yield


@pytest.mark.parametrize("given", [name for name in DTYPES if pairs(name)])
def test_a_cast_gives_the_hosts_bits(given):
    for wanted in pairs(given):
        values = edges(given, wanted)
        cast = dlhub.convert(dlhub.view(on_device(values)), "dlpack", dtype=wanted)
        expected = dlhub.convert(values, "numpy", dtype=wanted)
        try:
            assert_same_bits(dlhub.convert(cast, "numpy"), expected)
        except AssertionError as error:
            raise AssertionError(f"{given} to {wanted}: {error}") from None


def test_nvidias_assembler_takes_the_code(tmp_path):
    """The stand-in reads PTX more loosely than a driver does."""
    kinds = ["bool", "int4", "int64", "uint32", "float6_e2m3fn", "bfloat16", "float16", "float64"]
    modules = []
    for given, wanted in itertools.permutations(map(DType, [*kinds, "complex64"]), 2):
        if kind_of(wanted) >= kind_of(given):
            source, destination = Storage(given, given.bits < 8), Storage(wanted, wanted.bits < 8)
            modules.append(cast_code(CastForm(source, destination, 2, True, True)))
    for module in modules:
        (path := tmp_path / "cast.ptx").write_text(module)
        command = ["ptxas", "-O0", "-arch=sm_90", path, "-o", os.devnull]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("source", [torchlike, cupys, jaxlike], ids=lambda each: each.name)
@pytest.mark.parametrize("to", ["torchlike", "cupy", "jaxlike"])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_cast_that_needs_no_check_is_one_launch_and_no_wait(source, to, dtype):
    x = source.array(GRID)
    with gpu.logged() as log:
        y = dlhub.convert(x, to, dtype=dtype, stream=gpu.Stream())
    assert (len(log.launches), trips(log)) == (1, [])
    del x
    equal(y.get(), GRID.astype(dtype), strict=True)


def test_a_narrower_integer_waits_once_and_copies_nothing():
    x, out = torchlike.array(GRID), torchlike.array(GRID.astype(np.int8)[::-1])
    for options in ({}, {"out": out}):
        with gpu.logged() as log:
            y = dlhub.convert(x, "torchlike", dtype="int8", **options)
        assert [entry.name for entry in trips(log)] == ["cuStreamSynchronize"]
        equal(y.get(), GRID)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("int64", "int32"),
        ("int8", "uint64"),
        ("uint64", "int64"),
        ("int16", "int4"),
        ("int4", "uint2"),
    ],
)
def test_an_integer_that_does_not_fit_is_refused_as_on_the_host(given, wanted):
    has, holds = ml_dtypes.iinfo(given), ml_dtypes.iinfo(wanted)
    before = np.ones(1100, wanted)
    for misfit in {holds.min - 1, holds.max + 1, has.min, has.max}:
        if holds.min <= misfit <= holds.max or not has.min <= misfit <= has.max:
            continue
        values = np.array([0] * 1099 + [misfit], given)
        with pytest.raises(dlhub.ExchangeError) as on_host:
            dlhub.convert(values, "tvm", dtype=wanted)
        x, out = on_device(values), on_device(before)
        for options in ({}, {"out": out}):
            with pytest.raises(dlhub.ExchangeError) as refusal:
                dlhub.convert(x, "tvm", dtype=wanted, **options)
            assert str(refusal.value) == str(on_host.value)
        equal(dlhub.convert(out, "numpy"), before)


LAYOUTS = [np.s_[::2], np.s_[:, 1:4], np.s_[::-2, ::-3], np.s_[:0], np.s_[1, 2, ...], np.s_[:, 3:4]]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("device", [0, 1])
def test_any_layout_is_cast_into_any_other(layout, device):
    whole, expected = torchlike.array(-GRID[::-1].astype(np.float64), device), -GRID[::-1] * 1.0
    with gpu.logged() as log:
        x, out = cupys.array(GRID)[layout], whole[::-1][layout]
        dlhub.convert(x, "torchlike", dtype="float64", out=out)
    assert log.of("cuStreamSynchronize") == []
    expected[::-1][layout] = GRID[layout]
    equal(whole.get(), expected)


def test_transposed_and_broadcast_axes_are_cast_in_one_pass(monkeypatch):
    monkeypatch.setattr(device_casts, "_MAX_BLOCKS", 2)  # so that each thread has several turns
    values = np.arange(5 * 7 * 31, dtype=np.float32).reshape(5, 7, 31)
    x = torchlike.array(values)
    x.outline = np.broadcast_to(x.outline.transpose(2, 0, 1), (5, 31, 5, 7))
    with gpu.logged() as log:
        y = dlhub.convert(x, "cupy", dtype="float64")
    assert len(log.launches) == 1
    equal(y.get(), np.broadcast_to(values.transpose(2, 0, 1), (5, 31, 5, 7)))


def test_an_output_may_overlap_its_source():
    x = cupys.array(GRID)
    out = x.view(np.float32)[::-1]
    equal(dlhub.convert(x, "cupy", dtype="float32", out=out).get(), GRID)


def test_misaligned_arrays_are_cast():
    def shifted(values):
        array = Interface(np.append(np.uint8(0), values.view(np.uint8)), gpu.Stream())
        described = {"shape": values.shape, "typestr": values.dtype.str}
        array.__cuda_array_interface__ |= described | {"data": (array.block.address + 1, False)}
        return dlhub.view(array)

    out = shifted(np.zeros(8))
    dlhub.convert(shifted(GRID[1]), "dlpack", dtype="float64", out=out)
    equal(dlhub.convert(out, "numpy"), GRID[1])


def test_any_byte_but_zero_is_true():
    x = cupys.array(np.array([0, 1, 2, 255], np.uint8)).view(bool)
    for dtype in ("int8", "float32", "float8_e4m3fn"):
        y = dlhub.convert(x, "tvm", dtype=dtype)
        equal(dlhub.convert(y, "numpy").astype(int), [0, 1, 1, 1])


def test_packed_elements_are_read_at_any_stride_and_their_neighbours_kept():
    values = np.arange(-6, 6).astype("int4")
    packed = dlhub.view(on_device(values))
    stepped = redescribe(packed, shape=(4,), strides=(3,))
    equal(dlhub.convert(stepped, "torchlike", dtype="int8").get(), [-6, -3, 0, 3])
    x = torchlike.array(np.full(3, 7, np.int8))
    out = framework_named("tvm").adapter.wrap(redescribe(packed, shape=(3,)))
    dlhub.convert(x, "tvm", dtype="int4", out=out)
    equal(dlhub.convert(packed, "numpy").astype(int), [7, 7, 7, *range(-3, 6)])


def test_a_cast_is_captured_unless_it_is_new_or_checks(monkeypatch):
    monkeypatch.setattr(device_casts, "_kernels", {})
    x, stream = torchlike.array(GRID), torchlike.stream()
    for dtype in ("float32", "int8"):
        dlhub.convert(x, "torchlike", dtype=dtype)
    with stream.capture() as replay:
        with pytest.raises(dlhub.ExchangeError, match="Convert it once before the capture"):
            dlhub.convert(x, "torchlike", dtype="float64")
        with pytest.raises(dlhub.ExchangeError, match="checking that it fits int8 can't be"):
            dlhub.convert(x, "torchlike", dtype="int8")
        y = dlhub.convert(x, "torchlike", dtype="float32")
    x.set(-GRID)
    replay()
    equal(y.get(), -GRID)
