"""A library with no target holds a version of its code for each level of CPU."""

import ctypes
import pickle
import struct
import subprocess

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te, topi

import dlhub
from dlhub._compiler.cpu import levels
from dlhub._compiler.targets import CompileTarget, cpu_extensions, cpu_levels
from dlhub._libraries import cpu
from support import kernels
from support.models import dense
from support.processes import run_python

LEVELS = cpu_levels(CompileTarget("cpu").for_any_cpu())
HERE = max(level for level, each in enumerate(LEVELS) if not cpu.missing(cpu_extensions(each)))
A, B = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)


def layer():
    """It takes threads and scratch memory."""
    n = kernels.size("n")
    a, b = (te.placeholder((n, n), name=name) for name in "ab")
    return kernels.named("layer", [a, b, topi.matmul(topi.tanh(topi.matmul(a, b)), b)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "portable.so"
    dlhub.save(path, {"layer": dlhub.kernel(layer()), "network": dense(B)})
    return path


def test_any_loader_picks_the_newest_level_and_each_is_right(path):
    level = ctypes.c_int32.in_dll(ctypes.CDLL(path), levels.SYMBOL)
    assert level.value == HERE
    module, results = tvm_ffi.load_module(path), []
    content = path.read_bytes()  # read as docs/library-format.md describes
    _, size = struct.unpack("<QQ", content[-32:-16])
    block = tvm.runtime.tensor(np.frombuffer(content[-32 - size : -32], np.uint8))
    weights = (ctypes.c_void_p * 1)(block.data_ptr())
    for level.value in range(HERE + 1):
        module.layer(A, B, result := np.empty_like(A))
        np.testing.assert_allclose(result, np.tanh(A @ B) @ B, atol=1e-3)
        x, hidden = tvm.runtime.tensor(A), tvm.runtime.tensor(0 * A)
        module.network(x, hidden, ctypes.cast(weights, ctypes.c_void_p))
        np.testing.assert_allclose(hidden.numpy(), np.tanh(A @ B), atol=1e-4)
        results.append((result.tobytes(), hidden.numpy().tobytes()))
        with pytest.raises((TypeError, ValueError), match=r"(?s)layer\(a"):
            module.layer(A, B[:3], result)
    if HERE:  # only the oldest rounds each product
        assert all(old != new for old, new in zip(results[0], results[-1], strict=True))
    assert dlhub.load(path).layer(A, B).tobytes() == results[-1][0]


def test_a_pickle_runs_the_code_for_this_cpu():
    kernel = dlhub.kernel(kernels.matmul())
    assert pickle.loads(pickle.dumps(kernel))(A, B).tobytes() == kernel(A, B).tobytes()


def test_each_level_has_its_own_vectors_and_the_weights_are_there_once(path, tmp_path):
    code = subprocess.run(["objdump", "-d", path], capture_output=True, text=True, check=True)
    assert all(f"%{vector}mm" in code.stdout for vector in "xyz") or len(LEVELS) == 1
    assert path.read_bytes().count(B[7, :4].tobytes()) == 1
    dlhub.save(tmp_path / "one.so", {"add": dlhub.kernel(kernels.add())}, target="llvm")
    assert f"{levels.SYMBOL}1".encode() not in (tmp_path / "one.so").read_bytes()


def test_threads_and_scratch_memory_need_only_tvm_ffi_or_the_base_install(tmp_path):
    dlhub.save(tmp_path / "layer.so", {"layer": dlhub.kernel(layer())})
    output = run_python(
        """
        import os, sys
        sys.modules["torch"] = sys.modules["tvm"] = None
        import numpy as np, tvm_ffi
        ones, result = np.ones((300, 300), "f"), np.empty((300, 300), "f")
        tvm_ffi.load_module(os.environ["LIBRARY"]).layer(ones, ones, result)
        print(np.unique(result))
        import dlhub
        print(np.unique(dlhub.load(os.environ["LIBRARY"]).layer(ones, ones)))
        print("libtvm_runtime" in open("/proc/self/maps").read())
        """,
        LIBRARY=str(tmp_path / "layer.so"),
    )
    assert output.split() == ["[300.]", "[300.]", "False"]
