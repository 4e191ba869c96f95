"""Libraries that register global functions and classes, and export nothing."""

import gc
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm_ffi
from tvm_ffi import libinfo

import dlhub
from support.processes import run_python

SIGNATURE = "x: f32[n], out y: f32[n]"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("registering") / "registering.so"
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    source = Path(__file__).with_name("registering.cpp")
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", *includes, source, "-o", path], check=True
    )
    tvm_ffi.load_module(path)
    return path


@pytest.fixture(scope="module")
def scaler(path):
    @tvm_ffi.register_object("third_party.Scaler")
    class Scaler(tvm_ffi.Object):
        def __init__(self, factor):
            self.__ffi_init__(factor)

    return Scaler


def test_load_refuses_it_with_a_remedy_that_works(path):
    with pytest.raises(dlhub.Error, match=r"global names.*tvm_ffi\.load_module.*dlhub\.kernel"):
        dlhub.load(path)
    assert "third_party.negate" in tvm_ffi.registry.list_global_func_names()
    assert dlhub.kernel("third_party.negate", SIGNATURE)(torch.ones(2)).tolist() == [-1, -1]


@pytest.mark.parametrize("library", [np, torch, jnp], ids=lambda module: module.__name__)
def test_a_bound_method_is_a_source(scaler, library):
    triple = dlhub.kernel(scaler(3.0).apply, SIGNATURE)
    gc.collect()
    x = library.arange(6, dtype=library.float32)[::2]
    for _ in range(2):
        y = triple(x)
        assert (type(y), y.tolist()) == (type(x), [0, 6, 12])
    assert repr(triple).startswith("<dlhub.Kernel apply(")


def test_a_bound_method_runs_under_jit(scaler):
    halve = jax.jit(dlhub.kernel(scaler(0.5).apply, SIGNATURE))
    assert halve(jnp.arange(3.0)).tolist() == [0, 0.5, 1]


def test_another_projects_tvm_is_refused_by_name():
    output = run_python("""
        import tvm, dlhub
        from tvm import te
        tvm.__version__ = "0.25.dev0"
        x = te.placeholder((4,))
        try:
            dlhub.kernel(te.create_prim_func([x, te.compute(x.shape, lambda i: x[i])]))
        except dlhub.Error as error:
            print(error)
    """)
    assert output.startswith("dlhub compiles with TVM 0.27, got the TVM 0.25.dev0 of /")
