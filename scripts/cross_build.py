"""Builds with zig, whose C++ compiler carries its own headers and libraries for each platform.

`cross_build.py wheel 3.12` writes that Python's manylinux wheel to dist/.
`cross_build.py macos` checks that the extension compiles and links for macOS on arm64.
"""

import os
import platform
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GLIBC = "2.28"
_MACHO_ARM64 = bytes.fromhex("cffaedfe0c000001")


def build_wheel(python: str, folder: Path) -> None:
    machine = platform.machine()
    environment = _zig(f"{machine}-linux-gnu.{GLIBC}", "-s")
    # Through the sdist, so that a file missing from it shows.
    _run("uv", "build", "--quiet", "--python", python, "--out-dir", folder, **environment)
    (wheel,) = folder.glob("*.whl")
    # It refuses the tag if the extension needs a newer symbol or another library.
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{machine}"
    _run("auditwheel", "repair", "--plat", tag, "--only-plat", "--wheel-dir", "dist", wheel)


def check_macos(folder: Path) -> None:
    # NumPy's headers differ between systems. Taking the oldest shows that the floors are right too.
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    oldest = "--resolution", "lowest-direct", "--no-deps", *needs
    for_macos = "--python-platform", "aarch64-apple-darwin", "--python", sys.executable
    _run("uv", "pip", "install", "--quiet", *for_macos, "--target", folder, *oldest)
    # The system has the C++ library. Nothing here is run, so nothing is optimised.
    environment = _zig("aarch64-macos.11.0", "-undefined dynamic_lookup -nostdlib++")
    environment["CXXFLAGS"] += " -O0 -fno-sanitize=undefined -Wno-unused-command-line-argument"
    environment["CXXFLAGS"] += f" -I{folder}/numpy/_core/include -I{folder}/tvm_ffi/include"
    places = "--build-lib", folder, "--build-temp", folder
    _run(sys.executable, "setup.py", "--quiet", "build_ext", *places, **environment)
    (extension,) = folder.glob("dlhub/_native.*")
    if not extension.read_bytes().startswith(_MACHO_ARM64):
        sys.exit(f"{extension.name} is not a Mach-O file for arm64")
    print("The extension compiles and links for macOS on arm64. It has not been run.")


def _zig(target: str, link_flags: str) -> dict[str, str]:
    """These replace the flags that Python was built with, which are for this machine."""
    compiler = f"python-zig c++ -target {target}"
    return {
        **dict.fromkeys(["CC", "CXX"], compiler),
        **dict.fromkeys(["CFLAGS", "CXXFLAGS"], "-O3 -DNDEBUG -fwrapv -g0"),
        **dict.fromkeys(["LDSHARED", "LDCXXSHARED"], f"{compiler} -shared {link_flags}"),
    }


def _run(*command: str | Path, **environment: str) -> None:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(command, cwd=ROOT, env=os.environ | environment | {"PATH": path}, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        match sys.argv[1:]:
            case ["wheel", version]:
                build_wheel(version, Path(name))
            case ["macos"]:
                check_macos(Path(name))
            case _:
                sys.exit(__doc__)
