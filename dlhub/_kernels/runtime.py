"""What compiled code needs at run time: dlhub's pool, and TVM's runtime without its compiler."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from dlhub._base.aliases import PackedFunction
from dlhub._base.environment import require_linux
from dlhub._base.errors import Error
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._cuda import determinism, driver

# The variables through which generated code finds dlhub's functions, and runs a parallel loop.
TABLE_SYMBOL, LAUNCHER_SYMBOL = "__dlhub_runtime", "__TVMBackendParallelLaunch"
DEVICE_TABLE_SYMBOL = "__dlhub_device"
_CUDART = "libcudart.so.13"


@functools.cache
def connect_generated_code() -> None:
    """Have TVM's loader and its JIT hand dlhub's functions to all code from now on."""
    tables = {TABLE_SYMBOL: _native.runtime_table(), DEVICE_TABLE_SYMBOL: _native.device_table()}
    tables[determinism.SYMBOL] = determinism.address()
    for symbol, address in tables.items():
        ffi().LIB.TVMFFIEnvModRegisterContextSymbol(symbol.encode(), ctypes.c_void_p(address))


@functools.cache
def keep_children_off_tvms_pool() -> None:
    """Code that TVM compiled alone would wait there for threads that a forked child lacks."""

    def in_child() -> None:
        _native.set_thread_limit(_native.thread_limit())  # our default reads the variable too
        os.putenv("TVM_NUM_THREADS", "1")  # TVM reads it for each loop

    os.register_at_fork(after_in_child=in_child)


@functools.cache
def load_runtime() -> None:
    """Load what the Relax VM needs, and the workspaces of code that TVM compiled alone."""
    path = _tvm_library("libtvm_runtime.so")
    ffi()  # the runtime links against its library
    try:
        ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Error(
            f"TVM's runtime can't be loaded ({error}). Reinstall dlhub with its 'tvm' extra, "
            "dlhub[tvm], so that apache-tvm and apache-tvm-ffi match"
        ) from error


def load_cuda_runtime() -> None:
    """Load what runs the Relax VM on CUDA, or a kernel that TVM's runtime launches."""
    require_linux("CUDA", "Run on the CPU")
    if (version := driver.installed_version()) and version.major < 13:
        raise Error(
            "this code needs TVM's CUDA runtime, which needs CUDA 13, but the driver is for CUDA "
            f"{version}. Update it to release 580 or later. If an earlier dlhub saved the code, "
            "save it again"
        )
    _load_cuda_runtime()


@functools.cache
def _load_cuda_runtime() -> None:
    load_runtime()
    path = _tvm_library("libtvm_runtime_cuda.so")
    if not _load_first("libcuda.so.1"):
        raise Error(
            "TVM's CUDA runtime needs the NVIDIA driver, and libcuda.so.1 can't be loaded. "
            "Install the driver, or run on the CPU"
        )
    if not _load_first(_CUDART, *_cudart_paths()):
        raise Error(
            f"TVM's CUDA runtime needs {_CUDART}, which is neither in pip's nvidia packages nor "
            "on the system. Install it: pip install 'nvidia-cuda-runtime>=13,<14'"
        )
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(
            f"TVM's CUDA runtime can't be loaded ({error}). "
            "Update the NVIDIA driver to one for CUDA 13"
        ) from error


def may_use_cuda_pools(function: PackedFunction) -> bool:
    """Whether those exist, and it is one that TVM has compiled or loaded, whose code is unseen."""
    has_pools = ffi().get_global_func("device_api.cuda", allow_missing=True) is not None
    return has_pools and Path(_native.library_of(function)).name.startswith("libtvm_")


def _tvm_library(name: str) -> Path:
    """The file that `import tvm` would load, so that a process never holds two runtimes."""
    folders = [Path(custom)] if (custom := os.environ.get("TVM_LIBRARY_PATH")) else []
    for package in package_folders("tvm"):
        folders += [package / "lib", package.parent.parent / "build" / "lib"]
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise Error(
        f"TVM's runtime ({name}) is not installed. Install dlhub with its 'tvm' extra, "
        "dlhub[tvm], or set TVM_LIBRARY_PATH to a folder that holds it"
    )


def _cudart_paths() -> Iterator[Path]:
    for package in package_folders("nvidia"):
        yield from sorted(package.glob(f"*/lib/{_CUDART}"))
    for root in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if root:
            yield Path(root, "lib64", _CUDART)


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _load_first(*candidates: str | Path) -> bool:
    for candidate in candidates:
        try:
            ctypes.CDLL(str(candidate))
        except OSError:
            continue
        return True
    return False
