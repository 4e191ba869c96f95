"""Finds a CUDA compiler whose code the driver can run: NVRTC or nvcc, from pip or the system."""

import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dlhub._base.errors import Error
from dlhub._compiler.cuda.compilers import Compiler, Nvcc, Nvrtc, capability_of
from dlhub._cuda import driver
from dlhub._kernels.runtime import package_folders

_SYSTEM = Path("/usr/local/cuda")


def find_compiler(architecture: str | None = None) -> Compiler:
    """The first that can target `architecture`, such as sm_90, if one is given.

    If there is a driver, a compiler of a later major version is passed over.
    """
    homes = tuple(filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))))
    return _find(homes, shutil.which("nvcc"), driver.installed_version(), architecture)


@functools.cache
def _find(
    homes: tuple[str, ...], nvcc: str | None, here: driver.Version | None, architecture: str | None
) -> Compiler:
    too_new, unable = [], []
    for compiler in _compilers(homes, nvcc):
        if here is not None and compiler.version.major > here.major:
            too_new.append(compiler)
        elif architecture and not compiler.can_target(architecture):
            unable.append(compiler)
        else:
            return compiler
    if architecture and unable:
        raise _cannot_target(architecture, max(unable, key=lambda each: each.version), here)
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


def _cannot_target(architecture: str, newest: Compiler, here: driver.Version | None) -> Error:
    known = sorted(newest.capabilities)
    if known and capability_of(architecture) < known[0]:
        release = str(newest.version.major - 1)
    elif here is None or newest.version < here:
        release = str(here or 13)
    else:
        release = ""
    remedy = (
        f"Install one that can: pip install 'cuda-toolkit[nvrtc,cudart]=={release}.*'"
        if release
        else "Check the target's name, or update the driver and the toolkit"
    )
    return Error(
        f"no CUDA compiler here can target {architecture}. The newest, {newest}, knows "
        f"{', '.join(f'sm_{each}' for each in known)}. {remedy}"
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
