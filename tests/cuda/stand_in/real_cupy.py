"""Points CuPy at the stand-in's runtime. Import it before CuPy.

CuPy's own copy of the runtime asks the driver for tables that only NVIDIA's has.
"""

import ctypes as c
import importlib.util
import os
import subprocess
from pathlib import Path

from stand_in import gpu

runtime = c.CDLL(os.environ["LD_PRELOAD"].split(":")[0])


def replacement(name):
    return hasattr(runtime, name) and c.cast(runtime[name], c.c_void_p).value


def redirect_linked_copy():
    """It is linked into one module."""
    (package,) = importlib.util.find_spec("cupy_backends").submodule_search_locations
    (path,) = Path(package).resolve().glob("cuda/api/runtime.*.so")
    listing = subprocess.run(["nm", "--defined-only", path], capture_output=True, check=True)
    offsets = {
        name: int(at, 16) for at, _, name in map(str.split, listing.stdout.decode().splitlines())
    }
    base = c.cast(c.CDLL(path).PyInit_runtime, c.c_void_p).value - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and (target := replacement(name)):
            gpu.redirect(base + offset, target)


redirect_linked_copy()

import cupy  # noqa: E402, F401
