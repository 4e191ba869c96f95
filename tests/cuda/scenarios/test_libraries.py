"""Saved kernels and models are launched, or refused on a GPU or a driver that can't run them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import torchlike
from tvm.support import nvcc

import dlhub
from dlhub._compiler.cuda import device_code
from support.processes import run_python

RELEASED = Path(__file__).parents[2] / "kernels" / "libraries" / "released"
X = np.arange(8, dtype=np.float32)
MEMBERS = {
    "plain": (kernels.add, 2, 2 * X),
    "scratch": (kernels.with_scratch, 1, 2 * X[::-1]),
    "packed": (kernels.calling_back, 1, X),
    "model": (kernels.model, 1, 3 * X + 1),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    for name, (member, _, _) in MEMBERS.items():
        with gpu.reporting(architecture=80):
            dlhub.save(folder / f"{name}.so", {name: member}, target="cuda:sm_80")
    return folder


def call(path, name, device=0):
    return dlhub.load(path)[name](*[torchlike.array(X, device)] * MEMBERS[name][1]).get()


def refusal(path, name):
    with gpu.logged() as log, pytest.raises(dlhub.Error) as raised:
        call(path, name)
    assert log.launches == []
    return str(raised.value)


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("name", MEMBERS)
def test_what_is_saved_on_an_sm_80_runs_on_an_sm_90(folder, name, device):
    equal(call(folder / f"{name}.so", name, device), MEMBERS[name][2])


@pytest.mark.parametrize("name", MEMBERS)
def test_an_older_gpu_is_refused(folder, name):
    with gpu.reporting(architecture=75):
        assert "compiled for sm_80, but cuda:0 is sm_75" in refusal(folder / f"{name}.so", name)


@pytest.mark.parametrize("name", MEMBERS)
def test_cuda_13s_code_is_refused_on_a_driver_for_12(folder, name):
    with gpu.reporting(version=12080):
        message = refusal(folder / f"{name}.so", name)
    assert "compiled with CUDA 13.0, but the driver is for CUDA 12.8. Update the driver" in message


@pytest.fixture
def bare_cubins():
    """What TVM's own call of NVRTC gives."""

    def cubin(source):
        return device_code.compile_source(str(source), "sm_80").binary

    tvm_ffi.register_global_func("tvm_callback_cuda_compile", cubin, override=True)
    yield
    original = nvcc.tvm_callback_cuda_compile
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", original, override=True)


def test_a_bare_cubin_is_refused_on_another_family(bare_cubins, tmp_path):
    dlhub.save(tmp_path / "bare.so", {"packed": kernels.calling_back}, target="cuda:sm_80")
    assert "compiled for sm_80, but cuda:0 is sm_90" in refusal(tmp_path / "bare.so", "packed")


def test_a_pickle_runs_on_the_gpu():
    x = torchlike.array(X)
    equal(pickle.loads(pickle.dumps(kernels.add))(x, x).get(), 2 * X)


@pytest.mark.parametrize("name", ["plain", "scratch", "model"])
def test_saved_code_needs_neither_tvm_nor_a_runtime(folder, name):
    _, count, expected = MEMBERS[name]
    source = f"""
        import sys
        sys.modules["tvm"] = None
        import dlhub, numpy as np
        x = dlhub.convert(np.arange(8, dtype=np.float32), "tvm", device="cuda")
        print(dlhub.load({str(folder / f"{name}.so")!r}).{name}(*[x] * {count}, to="numpy"))
        print(any(name in open("/proc/self/maps").read() for name in ("cudart", "tvm_runtime")))
    """
    assert run_python(source, LD_PRELOAD="").splitlines() == [str(expected), "False"]


@pytest.mark.parametrize("release", ["266e208", "format2"])
def test_a_released_library_runs_on_alternating_streams(release):
    library = dlhub.load(RELEASED / f"{release}-cuda-x86_64.so")
    for turn in range(3):
        with torchlike.on(gpu.Stream()):
            x, ids = torchlike.array(X + turn), torchlike.array(np.int32([7] * 8))
            equal(library.take(x, ids).get(), [7 + turn] * 8)
            equal(library.scratch(x).get(), 2 * (X + turn)[::-1])
            equal(library.model(x).get(), 3 * (X + turn) + 1)


def test_under_plain_tvm_ffi_a_kernel_has_scratch_memory_and_raises_an_earlier_fault():
    source = f"""
        import numpy as np, pytest, tvm_ffi
        from stand_in.real_cupy import cupy
        module = tvm_ffi.load_module({str(RELEASED / "format2-cuda-x86_64.so")!r})
        x, ids, y = cupy.ones(2, "f"), cupy.asarray(np.int32([0, 2])), cupy.ones(2, "f")
        module.scratch(x, y)
        print(y.get())
        module.take(x, ids, y)
        print(y.get())
        with pytest.raises(Exception, match="take: an index .* got 2"):
            module.take(x, ids, y)
    """
    assert run_python(source).splitlines() == ["[2. 2.]", "[1. 0.]"]
