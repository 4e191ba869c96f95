"""Finding a CUDA compiler, with only what pip installs, and saying what to install."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu
from stand_in.build import PACKAGES
from stand_in.frameworks import torchlike

import dlhub
from dlhub._compiler.cuda import toolkits
from support import kernels

X = np.arange(16, dtype=np.float16).reshape(4, 4)


@pytest.fixture
def pip(tmp_path, monkeypatch):
    """The folder of pip's NVIDIA packages, which is empty, on a machine with no other toolkit."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolkits, "_SYSTEM", tmp_path / "absent")
    monkeypatch.setattr(toolkits, "package_folders", lambda name: [tmp_path])
    toolkits._find.cache_clear()
    yield tmp_path
    toolkits._find.cache_clear()


def install_as_torch_does(pip):
    """NVRTC and the runtime's own headers, without those of crt or CCCL."""
    (pip / "cu13" / "include").mkdir(parents=True)
    (pip / "cu13" / "lib").symlink_to(PACKAGES / "cu13" / "lib")
    for header in PACKAGES.glob("cu13/include/*.h*"):
        (pip / "cu13" / "include" / header.name).symlink_to(header)


def squared():
    x = torchlike.array(X)
    return dlhub.kernel(kernels.matmul("float16", "float32"))(x, x).get()


def test_what_pypis_torch_brings_is_enough(pip):
    install_as_torch_does(pip)
    equal(squared(), X @ X)


def test_with_no_compiler_the_package_is_named(pip):
    with pytest.raises(dlhub.Error, match=r"pip install 'cuda-toolkit\[nvrtc,cudart\]==13.0.\*'"):
        squared()


def test_a_compiler_that_is_too_new_for_the_driver_is_refused(pip):
    install_as_torch_does(pip)
    message = r"the driver is for CUDA 12.8, so it can't run code from .*==12.8.\*'"
    with gpu.reporting(version=12080), pytest.raises(dlhub.Error, match=message):
        squared()


def install_old_nvcc(home):
    """It answers as CUDA 12.0's does, and compiles nothing."""
    (program := home / "bin" / "nvcc").parent.mkdir(parents=True)
    program.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo release 12.0, || echo sm_70 sm_80 sm_90\n'
    )
    program.chmod(0o755)
    return program


def test_a_compiler_that_cannot_target_the_gpu_is_passed_over(pip, monkeypatch):
    install_as_torch_does(pip)
    old = install_old_nvcc(pip / "old")
    monkeypatch.setenv("CUDA_HOME", str(pip / "old"))
    assert toolkits.find_compiler("sm_90a").path == old
    with gpu.reporting(architecture=120):
        equal(squared(), X @ X)


def test_an_older_compiler_serves_a_gpu_that_the_first_has_dropped(pip, monkeypatch):
    install_as_torch_does(pip)
    old = install_old_nvcc(pip / "old")
    monkeypatch.setattr(toolkits, "_SYSTEM", pip / "old")
    assert toolkits.find_compiler("sm_70").path == old
    assert toolkits.find_compiler("sm_90").version.major == 13


@pytest.mark.parametrize(
    ("install", "architecture", "remedy"),
    [
        (install_as_torch_does, 70, r"==12\.\*'"),
        (lambda pip: install_old_nvcc(pip / "cu12"), 120, r"==13\.0\.\*'"),
        (install_as_torch_does, 990, "update the driver and the toolkit"),
    ],
    ids=["old GPU", "old compiler", "unknown GPU"],
)
def test_a_gpu_that_no_compiler_can_target_is_refused(pip, install, architecture, remedy):
    install(pip)
    message = f"no CUDA compiler here can target sm_{architecture}.*sm_80.*{remedy}"
    with gpu.reporting(architecture=architecture), pytest.raises(dlhub.Error, match=message):
        squared()


NVCC = shutil.which("nvcc")


def test_nvcc_serves_where_there_is_no_nvrtc(monkeypatch):
    compiler = toolkits.Nvcc(Path(NVCC))
    assert compiler.can_target("sm_90")
    monkeypatch.setattr(toolkits, "_find", lambda *_: compiler)
    x = torchlike.array(X[0].astype(np.float32))
    equal(dlhub.kernel(kernels.add())(x, x).get(), 2 * X[0])
