"""`python -m dlhub`."""

import jax
import numpy as np
import torch
import tvm

import dlhub
from support.processes import run_python

RUN = "import runpy; runpy.run_module('dlhub', run_name='__main__')"


def report(source=RUN, **environment):
    lines = run_python(source, CUDA_VISIBLE_DEVICES="", **environment).splitlines()
    return {line[:20].strip(): line[20:] for line in lines}


def test_it_lists_versions_and_says_why_there_is_no_gpu(cache_folder):
    found = report()
    assert found["Cache"] == f"{cache_folder}: 0 entries, 0.0 MiB of 2048 MiB"
    modules = {"dlhub": dlhub, "numpy": np, "torch": torch, "jax": jax, "TVM compiler": tvm}
    for title, module in modules.items():
        assert found[title].startswith(module.__version__)
    assert {found[name].rpartition(". ")[2] for name in ("numpy", "torch", "jax", "tvm")} == {
        "Native route"
    }
    assert "; no device (" in found["cupy"]
    assert found["CUDA driver"].startswith("unavailable: needs CUDA, but")


def test_it_gives_a_remedy_for_what_is_missing_or_broken(tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('libcublas.so is gone')")
    shadow = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    hide = "sys.modules.update(torch=None, jax=None, tvm=None)"
    found = report(f"{shadow}; {hide}; {RUN}", PATH="")
    for title, extra in [("torch", "torch"), ("jax", "jax"), ("TVM compiler", "tvm")]:
        assert found[title].startswith("unavailable")
        assert found[title].endswith(f"dlhub[{extra}]")
    assert found["cupy"].startswith("broken: OSError: libcublas.so is gone. Reinstall it")
    assert "dlhub[tvm]" in found["TVM's CUDA runtime"]
    assert "dlhub[tvm]" in found["CUDA compiler"]
    assert found["tvm"].startswith("tvm_ffi ")
