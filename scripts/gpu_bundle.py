"""Writes build/gpu-bundle/: the GPU tests and benchmarks for an offline machine.

That machine needs x86-64 Linux, Python 3.11 to 3.13, torch, JAX, CuPy, pytest, hypothesis,
setuptools and g++. It needs no TVM. This one needs TVM's compiler and NVRTC or nvcc, but no GPU.
"""

import argparse
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "build" / "gpu-bundle"
ARCHITECTURES = ("sm_80", "sm_90")
PYTHONS = ("3.11", "3.12", "3.13")
PACKAGES = ("apache-tvm-ffi", "cloudpickle", "jax-tvm-ffi", "platformdirs", "typing_extensions")
MAX_BYTES = 60 << 20

SOURCE = ("dlhub", "adapters", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md")
# The other GPU tests need TVM's compiler.
TESTS = ("exchange", "graphs", "jax", "matrix", "mixing", "races", "saved", "scratch", "workloads")
SUITE = ("tests/conftest.py", "tests/support", "benchmarks", "pyproject.toml")
SUITE += tuple(f"tests/gpu/test_{name}.py" for name in TESTS)
# `dlhub/adapters` is a link for mypy.
LEFT_OUT = shutil.ignore_patterns("__pycache__", "*.so", "adapters")


def copy(names: tuple[str, ...], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=LEFT_OUT)
        else:
            shutil.copy(ROOT / name, folder / name)


def download_wheels(folder: Path) -> None:
    """At this environment's versions, since the kernels are compiled against its tvm-ffi."""
    pinned = [f"{package}=={version(package)}" for package in PACKAGES]
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "2014")]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}", *platforms]
    for python in PYTHONS:
        command = [sys.executable, "-m", "pip", "download", f"--python-version={python}"]
        subprocess.run([*command, *options, *pinned], check=True)
    (folder / "requirements.txt").write_text("\n".join(pinned))


def compile_kernels(folder: Path, architectures: list[str]) -> None:
    sys.path.insert(0, str(ROOT))
    from benchmarks import gpu_libraries
    from tests.support import gpu_kernels

    folder.mkdir()
    for architecture in architectures:
        for group in gpu_kernels.GROUPS:
            gpu_kernels.save(folder / f"{group}-{architecture}.so", group, architecture)
        for name in gpu_libraries.NAMES:
            print(f"Compiling {name} for {architecture}", flush=True)
            gpu_libraries.save(folder, name, architecture)


def compress(folder: Path) -> None:
    shutil.make_archive(str(folder), "gztar", folder.parent, folder.name)
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help=f"by default {' '.join(ARCHITECTURES)}")
    architectures = parser.parse_args().architectures or [*ARCHITECTURES]
    if wrong := [each for each in architectures if not re.fullmatch(r"sm_\d+", each)]:
        parser.error(f"{wrong[0]!r} is no architecture, as sm_90 is")
    if BUNDLE.exists():
        shutil.rmtree(BUNDLE)
    copy(SOURCE, BUNDLE / "source")
    copy(SUITE, BUNDLE)
    shutil.copy(ROOT / "scripts" / "gpu_bundle_run.sh", BUNDLE / "run.sh")
    download_wheels(BUNDLE / "wheels")
    compile_kernels(BUNDLE / "kernels", architectures)
    compress(BUNDLE / "kernels")
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    if size > MAX_BYTES:
        sys.exit(f"{BUNDLE} takes {size / 2**20:.0f} MiB, past the limit of {MAX_BYTES >> 20}")
    print(f"Wrote {BUNDLE} ({size / 2**20:.0f} MiB). Copy it to the GPU's machine and run run.sh")


if __name__ == "__main__":
    main()
