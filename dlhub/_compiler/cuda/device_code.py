"""Compiles the CUDA source that TVM generates, for dlhub's launcher or for TVM's runtime."""

import contextlib
import functools
from collections.abc import Iterator

import tvm_ffi
from tvm.support import nvcc

from dlhub._base.aliases import RuntimeModule
from dlhub._base.errors import Error
from dlhub._compiler.cuda.compilers import Compiler, DeviceCode
from dlhub._compiler.cuda.toolkits import find_compiler
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._cuda import driver
from dlhub._libraries.gpu import FAT_BINARY
from dlhub._libraries.manifest import Record

_HOOK = "tvm_callback_cuda_compile"
# Unloading one changes the current device, and pulls its kernels from under any CUDA graph.
_never_unloaded: list[RuntimeModule] = []


def compile_source(source: str, architecture: str) -> DeviceCode:
    return _compile(find_compiler(architecture), source, architecture)


@functools.lru_cache(maxsize=8)  # several devices, and a pickle, ask for the same
def _compile(compiler: Compiler, source: str, architecture: str) -> DeviceCode:
    return compiler.compile(source, architecture)


def single_image(code: DeviceCode) -> DeviceCode:
    """TVM's runtime holds one form. PTX runs on any newer GPU, but on no older driver."""
    here = driver.installed_version()
    if code.ptx and not (here and code.version and here < code.version):
        return code._replace(binary=b"")
    return code._replace(ptx=b"")


def requirements(code: DeviceCode) -> Record:
    """What the manifest says of it."""
    is_fat = code.binary.startswith(FAT_BINARY)
    held = {"cubin": code.binary, "ptx": code.ptx or is_fat}
    return {"cuda": code.version, "forms": [form for form in held if held[form]]}


def users_compiler() -> tvm_ffi.Function | None:
    """The hook through which TVM compiles CUDA, if the user has replaced it."""
    hook = tvm_ffi.get_global_func(_HOOK)
    return None if hook.same_as(nvcc.tvm_callback_cuda_compile) else hook


@contextlib.contextmanager
def compiling_for_tvm(target: TvmTarget) -> Iterator[None]:
    """Within `compiling`: TVM's runtime gets its device code from dlhub's choice of compiler."""
    if users_compiler():
        yield
        return
    failures = []

    def hook(source: str) -> bytes:
        try:
            code = single_image(compile_source(str(source), str(target.attrs["arch"])))
        except Error as error:  # it would lose its class on the way through TVM
            failures.append(error)
            return b""
        return code.binary or code.ptx

    tvm_ffi.register_global_func(_HOOK, hook, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(_HOOK, nvcc.tvm_callback_cuda_compile, override=True)
    if failures:
        raise failures[0]


def keep_loaded(module: RuntimeModule) -> RuntimeModule:
    """Keep the device code among `module`'s imports for as long as the process."""
    for imported in module.imports:
        if imported.kind == "cuda":
            _never_unloaded.append(imported)
        keep_loaded(imported)
    return module
