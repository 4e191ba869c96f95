"""Builds the stand-in libraries with g++ and the headers of pip's CUDA runtime.

They report those headers' CUDA version. As a script, it runs Python on them with its arguments.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NATIVE = Path(__file__).resolve().with_name("native")
(PACKAGES,) = map(Path, importlib.util.find_spec("nvidia").submodule_search_locations)
DRIVER = ("ptx_machine", "ptx_reader", "launches", "pools", "libcuda")

UNMODELLED = """
#include <stdio.h>
#define UNMODELLED(name) __attribute__((weak, section("unmodelled"))) int name() { \\
  static int times; \\
  if (!times++) fputs("the stand-in lacks " #name "\\n", stderr); \\
  return 801; \\
}
"""


def environment():
    """The variables under which a new process finds the stand-in in place of CUDA."""
    (header,) = PACKAGES.glob("cu*/include/cuda.h")
    sources = [header, Path(__file__), *sorted(NATIVE.iterdir())]
    digest = hashlib.sha1(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = NATIVE.parents[3] / "build" / "stand-in" / digest[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("libcudart.so.*")):
            build(folder, header)
    (runtime,) = folder.glob("libcudart.so.*")
    # torch's RPATH goes before LD_LIBRARY_PATH.
    paths = {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": runtime, "PYTHONPATH": NATIVE.parents[1]}
    paths = {
        key: ":".join(filter(None, [str(path), os.getenv(key)])) for key, path in paths.items()
    }
    return os.environ | paths | {"CUPY_COMPILE_WITH_PTX": "1", "CUPY_CACHE_DIR": f"{folder}/cupy"}


def build(folder, header):
    version = int(re.search(r"#define CUDA_VERSION (\d+)", header.read_text())[1])
    options = [f"-DVERSION={version}", *(f"-I{path}" for path in PACKAGES.glob("cu*/include"))]
    (real_runtime,) = PACKAGES.glob("cu*/lib/libcudart.so.*")
    exported = subprocess.check_output(["nm", "-D", "--defined-only", real_runtime], text=True)
    for prefix, text in [("cu", header.read_text(errors="ignore")), ("cuda", exported)]:
        calls = sorted(set(re.findall(rf"\b{prefix}[A-Z]\w+", text)))
        stubs = "".join(f"UNMODELLED({call})\n" for call in calls)
        (folder / f"{prefix}.c").write_text(UNMODELLED + stubs)

    def compile_one(source):
        tuning = ["-O2", "-frounding-math"] if source.stem == "ptx_machine" else []
        compiler = ["gcc"] if source.suffix == ".c" else ["g++", "-std=c++17"]
        subprocess.run(
            [*compiler, "-fPIC", "-c", source, *options, *tuning], cwd=folder, check=True
        )

    def link(name, objects, *extra):
        files = [f"{stem}.o" for stem in objects]
        command = ["g++", "-shared", "-pthread", *files, "-o", name, f"-Wl,-soname,{name}", *extra]
        subprocess.run(command, cwd=folder, check=True)

    sources = [*(NATIVE / f"{stem}.cpp" for stem in (*DRIVER, "libcudart")), *folder.glob("*.c")]
    sources.append(NATIVE / "libnvidia-ml.c")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources))
    link("libnvidia-ml.so.1", ["libnvidia-ml"])
    link("libcuda.so.1", [*DRIVER, "cu"], "-Wl,-Bsymbolic", "-ldl")
    # Its users ask for the runtime's symbols by version, and the version is the library's name.
    runtime = f"libcudart.so.{version // 1000}"
    link(runtime, ["libcudart", "cuda"], "libcuda.so.1", "-Wl,--default-symver,-Bsymbolic")


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
