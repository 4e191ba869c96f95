"""Libraries that dlhub didn't write."""

import gc
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm
from tvm import te
from tvm_ffi import libinfo

import dlhub

INCLUDES = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]


def c_library(path, source):
    command = ["cc", "-shared", "-fPIC", *INCLUDES, "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    c_library(folder / "libneighbour.so", "float neighbour(void) { return 42; }")
    source = Path(__file__).with_name("foreign.cpp")
    linking = ["-L.", "-lneighbour", "-Wl,-rpath,$ORIGIN", "-o", "foreign.so"]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *INCLUDES, source, *linking]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "foreign.so"


@pytest.fixture(scope="module")
def library(path):
    return dlhub.load(path)


def test_it_lists_its_kernels_and_finds_its_neighbours(library):
    assert list(library) == ["add_bias", "ask_neighbour", "combine", "plan", "run_plan"]
    assert library.ask_neighbour() == 42


def test_views_and_optional_tensors(library):
    x, y = jnp.arange(4.0), np.zeros(8, np.float32)
    library.add_bias(x, None, y[::2])
    assert y.tolist() == [0, 0, 1, 0, 2, 0, 3, 0]
    add = dlhub.kernel(library.add_bias, "x: f32[n], bias: f32[n] | None, out y: f32[n]")
    assert add(torch.ones(4), x).tolist() == [1, 2, 3, 4]
    assert pickle.loads(pickle.dumps(add))(x).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "kind"), [(np.array, np.ndarray), (torch.tensor, torch.Tensor), (jnp.array, jax.Array)]
)
def test_lists_strings_and_the_environment_allocator(library, make, kind):
    values = np.array([2, 3], np.float32)
    result = library.combine([make(values), values[::-1]], "product")
    assert isinstance(result, kind)
    assert result.tolist() == [6, 6]


def test_an_error_keeps_its_type(library):
    with pytest.raises(ValueError, match="no mode mean"):
        library.combine([np.ones(1, "f")], "mean")


def test_an_opaque_result_keeps_its_tensor_and_goes_back_in(library):
    plan = library.plan(torch.full((100_000,), 7.0))
    gc.collect()
    torch.zeros(100_000)
    assert library.run_plan(plan, 99_999) == 7


def test_load_says_what_the_kernels_need(path):
    x = np.ones(17, np.float32)
    x = x[1:] if x.ctypes.data % 64 == 0 else x[:-1]
    with pytest.raises(dlhub.ExchangeError, match="align"):
        dlhub.load(path, copy=False).plan(x)
    dlhub.load(path, copy=False, align=4).plan(x)


def test_a_library_exported_by_tvm(tmp_path):
    a = te.placeholder((te.var("n"),), name="a")
    function = te.create_prim_func([a, te.compute(a.shape, lambda i: a[i] * 2)])
    tvm.compile(function.with_attr("global_symbol", "twice")).export_library(str(tmp_path / "t.so"))
    twice = dlhub.kernel(dlhub.load(tmp_path / "t.so").twice, "a: f32[n], out b: f32[n]")
    assert twice(np.arange(4, dtype=np.float32)[::-1]).tolist() == [6, 4, 2, 0]


def test_a_library_with_nothing_to_call_or_a_missing_symbol(tmp_path):
    with pytest.raises(dlhub.Error, match="must export TVM functions"):
        dlhub.load(c_library(tmp_path / "plain.so", "int f(void) { return 0; }"))
    source = "int absent(void); int __tvm_ffi_f(void) { return absent(); }"
    with pytest.raises(dlhub.Error, match=r"can't be loaded.*undefined symbol: absent"):
        dlhub.load(c_library(tmp_path / "unresolved.so", source))


VERSION_1 = """{"format": 1, "entries": {"fill": {
    "signature": "value: int32 = 7, out y: int32[2]", "returned": [],
    "builds": {"cpu": {"symbol": "fill", "align": 0, "pooled": false, "index_bits": 32,
                       "nonempty": [], "filled": [1], "extensions": []}}}}}"""
FILL = """
#include <tvm/ffi/c_api.h>
int __tvm_ffi_fill(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  char* held = args[1].v_ptr;
  if (args[1].type_index == kTVMFFITensor) held += sizeof(TVMFFIObject);
  DLTensor* y = (DLTensor*)held;
  ((int32_t*)y->data)[0] = ((int32_t*)y->data)[1] = args[0].v_int64;
  return 0;
}
"""


def assembled(path, manifest):
    constant = f"const char dlhub_manifest[{len(manifest)}] = {json.dumps(manifest)};"
    return c_library(path, FILL + constant)


def test_format_version_1_still_loads(tmp_path):
    library = dlhub.load(assembled(tmp_path / "one.so", VERSION_1))
    assert library.fill().tolist() == [7, 7]
    assert library.fill(3).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "format version 2, got 3: a newer dlhub"),
        ('"extensions": []', '"extensions": ["xop", "sme"]', "needs a CPU with .*this one lacks"),
        ('"align": 0, ', "", "damaged manifest"),
        ("}}}}}", "", "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_honoured(tmp_path, old, new, message):
    with pytest.raises(dlhub.Error, match=message):
        dlhub.load(assembled(tmp_path / "other.so", VERSION_1.replace(old, new)))


def test_a_file_may_have_any_name(tmp_path):
    shutil.copy(assembled(tmp_path / "a.so", VERSION_1 + " "), tmp_path / "my kernels; v2")
    assert dlhub.load(tmp_path / "my kernels; v2").fill().tolist() == [7, 7]
