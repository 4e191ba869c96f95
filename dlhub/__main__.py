"""`python -m dlhub` shows the frameworks, the devices and the cache, or what to do about each."""

import functools
import importlib
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points

import dlhub
from dlhub._arrays.registry import ENTRY_POINT_GROUP, framework_named
from dlhub._base.errors import require, type_name
from dlhub._base.ffi import ffi
from dlhub._cuda import driver
from dlhub._kernels.runtime import load_cuda_runtime
from dlhub._libraries import cache

Check = tuple[str, Callable[[], str]]


def checks() -> Iterator[Check]:
    yield "dlhub", lambda: f"{dlhub.__version__} on Python {platform.python_version()}"
    for name in ("numpy", "torch", "jax", "cupy", "tvm"):
        yield name, functools.partial(_framework, name)
    for name in sorted(entry_points(group=ENTRY_POINT_GROUP).names):
        yield name, functools.partial(_framework, name)
    yield "TVM compiler", _compiler
    yield "Cache", cache.report
    yield "CUDA driver", _driver
    yield "TVM's CUDA runtime", _cuda_runtime
    yield "CUDA compiler", _cuda_compiler


def _framework(name: str) -> str:
    framework = framework_named(name)
    if framework.route is None:
        route = "No native route: only the built-in adapters have one"
    elif framework.route.obstacle:
        route = f"No native route: {framework.route.obstacle}"
    else:
        route = "Native route"
    return f"{framework.report().rstrip('.')}. {route}"


def _compiler() -> str:
    importlib.import_module("dlhub._compiler")  # refuses a TVM that it can't use
    version, ffi_version = require("tvm", extra="tvm").__version__, ffi().__version__
    if version.startswith("0.27.") and ffi_version.startswith(("0.1.15", "0.1.16")):
        return (
            f"{version}, which crashes under tvm-ffi {ffi_version} when a PrimFunc is pickled, "
            "copied or tensorized. Install a pair that works: dlhub[tvm]"
        )
    return str(version)


def _driver() -> str:
    devices = [
        f"cuda:{index} {driver.device_name(index)} ({driver.architecture(index)})"
        for index in range(driver.device_count())
    ]
    return f"{driver.version()}; {', '.join(devices)}"


def _cuda_runtime() -> str:
    load_cuda_runtime()
    return "loads"


def _cuda_compiler() -> str:
    from dlhub._compiler.cuda.toolkits import find_compiler

    count = driver.device_count() if driver.installed_version() else 0
    architectures = [driver.architecture(index) for index in range(count)]
    compilers = [find_compiler(each) for each in architectures] or [find_compiler()]
    return ", ".join(dict.fromkeys(map(str, compilers)))


def outcome(check: Callable[[], str]) -> str:
    try:
        return check()
    except dlhub.Error as error:
        return f"unavailable: {error}"
    except Exception as error:  # a broken installation may raise anything
        reason = str(error).strip().partition("\n")[0]
        return f"broken: {type_name(error)}: {reason}. Reinstall it, or uninstall it"


if __name__ == "__main__":
    for title, check in checks():
        print(f"{title:<20}{outcome(check)}", flush=True)
