"""Finds a CUDA compiler whose code the driver can run: NVRTC or nvcc, from pip or the system."""

import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dlhub._base.errors import Error
from dlhub._compiler.cuda.compilers import Compiler, Nvcc, Nvrtc
from dlhub._cuda import driver
from dlhub.kernels._runtime import package_folders

_SYSTEM = Path("/usr/local/cuda")


def find_compiler() -> Compiler:
    """The first that isn't of a later major version than the driver, if there is a driver."""
    homes = tuple(filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))))
    return _find(homes, shutil.which("nvcc"), driver.installed_version())


@functools.cache
def _find(homes: tuple[str, ...], nvcc: str | None, here: driver.Version | None) -> Compiler:
    too_new = []
    for compiler in _compilers(homes, nvcc):
        if here is None or compiler.version.major <= here.major:
            return compiler
        too_new.append(compiler)
    remedy = f"pip install 'cuda-toolkit[nvrtc,cudart]=={here or 13}.*'"
    if too_new:
        raise Error(
            f"the driver is for CUDA {here}, so it can't run code from {too_new[0]}. "
            f"Install a compiler for that driver, {remedy}, or update the driver"
        )
    raise Error(
        "compiling for CUDA needs NVRTC or nvcc, and neither is in CUDA_HOME, in pip's nvidia "
        f"packages or on PATH. Install one: {remedy}"
    )


def _compilers(homes: tuple[str, ...], nvcc: str | None) -> Iterator[Compiler]:
    for home in map(Path, homes):
        yield from _in_toolkit(home)
    for packages in package_folders("nvidia"):
        for home in sorted(packages.glob("cu[0-9]*"), reverse=True):
            yield from _in_toolkit(home)
        # CUDA 12's wheels have a folder each, and none has nvcc.
        yield from _nvrtc_in(packages / "cuda_nvrtc", sorted(packages.glob("cuda_*/include")))
    if nvcc:
        yield from _nvrtc_in(home := Path(nvcc).resolve().parent.parent, _headers_in(home))
        yield from _nvcc_at(Path(nvcc))
    yield from _in_toolkit(_SYSTEM)


def _in_toolkit(home: Path) -> Iterator[Compiler]:
    """NVRTC comes first: it is quicker, and needs no C++ compiler for the host."""
    yield from _nvrtc_in(home, _headers_in(home))
    yield from _nvcc_at(home / "bin" / "nvcc")


def _headers_in(home: Path) -> list[Path]:
    folders = [home / "include", *sorted(home.glob("targets/*/include"))]
    return [*folders, *(folder / "cccl" for folder in folders)]


def _nvrtc_in(home: Path, headers: list[Path]) -> Iterator[Compiler]:
    if any((folder / "cuda_fp16.h").is_file() for folder in headers):
        for library in sorted(home.glob("lib*/libnvrtc.so.[0-9][0-9]"), reverse=True):
            yield Nvrtc(library, headers)


def _nvcc_at(program: Path) -> Iterator[Compiler]:
    if program.is_file():
        yield Nvcc(program.absolute())
