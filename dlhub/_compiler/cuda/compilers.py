"""NVIDIA's two compilers. Unlike TVM's own calls of them, these ask for no fast-math."""

import ctypes
import functools
import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from dlhub._base.errors import Error
from dlhub._cuda.driver import Version

_MAX_REPORT = 2000
_FIRST_WITH_FAMILIES = Version(12, 9)  # targets such as sm_100f
# All that TVM's code takes from CCCL, which PyPI's torch doesn't install.
_STANDARD_HEADERS = {
    "cuda/std/cstdint": """
namespace cuda::std {
using int8_t = signed char;   using uint8_t = unsigned char;
using int16_t = short;        using uint16_t = unsigned short;
using int32_t = int;          using uint32_t = unsigned;
using int64_t = long long;    using uint64_t = unsigned long long;
}
#define INFINITY __int_as_float(0x7f800000)
""",
    "cuda/std/type_traits": """
namespace cuda::std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <class A, class B> struct is_same { static constexpr bool value = is_same_v<A, B>; };
template <bool, class = void> struct enable_if {};
template <class A> struct enable_if<true, A> { using type = A; };
template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <class> struct is_integral;
template <class> struct is_signed;
template <class> struct is_unsigned;
template <class> struct is_floating_point;
}
""",
}


class DeviceCode(NamedTuple):
    """Compiled kernels, in the forms that the driver loads."""

    binary: bytes  # a cubin, or a fat binary that holds the PTX too
    ptx: bytes = b""  # for newer GPUs than a cubin's
    version: Version | None = None  # of the compiler


class Compiler(ABC):
    """One installed CUDA compiler."""

    path: Path
    version: Version

    @abstractmethod
    def compile(self, source: str, architecture: str) -> DeviceCode: ...

    @property
    @abstractmethod
    def capabilities(self) -> frozenset[int]:
        """The GPUs that it compiles for, with 90 for sm_90."""

    def can_target(self, architecture: str) -> bool:
        if architecture.endswith("f") and self.version < _FIRST_WITH_FAMILIES:
            return False
        return capability_of(architecture) in self.capabilities

    def __str__(self) -> str:
        return f"{self.path} (CUDA {self.version})"

    def _failure(self, report: bytes) -> Error:
        text = report.decode(errors="replace").strip()[-_MAX_REPORT:]
        remedy = "Change what it objects to, or the target"
        if re.search("(could not|cannot) open source file|No such file", text):
            crt = "crt" if self.version.major > 12 else "nvcc"
            remedy = (
                f"Install the headers: pip install 'cuda-toolkit[cccl,{crt}]=={self.version}.*'"
            )
        return Error(f"{self} could not compile the kernels:\n{text}\n{remedy}")


class Nvrtc(Compiler):
    """The compiler as a library, which is the one that CUDA builds of torch and CuPy bring."""

    def __init__(self, path: Path, headers: Sequence[Path]) -> None:
        self.path, self._headers = path, headers
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # it opens them by name alone
            ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(path))
        major, minor = c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        self.version = Version(major.value, minor.value)

    @functools.cached_property
    def capabilities(self) -> frozenset[int]:
        count = c_int()
        self._library.nvrtcGetNumSupportedArchs(byref(count))
        found = (c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(found)
        return frozenset(found)

    def compile(self, source: str, architecture: str) -> DeviceCode:
        needs_cccl = set(re.findall(r"#include <(cuda/.*)>", source)) - _STANDARD_HEADERS.keys()
        headers = {} if needs_cccl else _STANDARD_HEADERS
        options = ["-std=c++17", "-default-device", "--device-int128", f"-arch={architecture}"]
        options += [f"-I{folder}" for folder in self._headers]
        program, library = c_void_p(), self._library
        library.nvrtcCreateProgram(
            byref(program),
            source.encode(),
            b"kernels.cu",
            len(headers),
            *map(_strings, (list(headers.values()), list(headers))),
        )
        try:
            if library.nvrtcCompileProgram(program, len(options), _strings(options)):
                raise self._failure(self._output(program, "ProgramLog").rstrip(b"\0"))
            binary, ptx = self._output(program, "CUBIN"), self._output(program, "PTX")
            return DeviceCode(binary, ptx, self.version)
        finally:
            library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._library[f"nvrtcGet{kind}Size"](program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._library[f"nvrtcGet{kind}"](program, output)
        return output.raw


class Nvcc(Compiler):
    """The compiler as a program."""

    def __init__(self, path: Path) -> None:
        self.path = path
        report = subprocess.run([path, "--version"], capture_output=True, check=False).stdout
        if not (release := re.search(rb"release (\d+)\.(\d+)", report)):
            raise Error(f"{path} doesn't say its version. Reinstall it, or set CUDA_HOME")
        self.version = Version(*map(int, release.groups()))

    @functools.cached_property
    def capabilities(self) -> frozenset[int]:
        done = subprocess.run([self.path, "--list-gpu-code"], capture_output=True, check=False)
        return frozenset(map(int, re.findall(rb"sm_(\d+)", done.stdout)))

    def compile(self, source: str, architecture: str) -> DeviceCode:
        options = ["-O3", "-std=c++17", "--expt-relaxed-constexpr", f"-arch={architecture}"]
        # CUDA 13's way of compressing is unknown to older tools.
        command = [str(self.path), *options, "-fatbin", "-Xfatbin=-compress=false", "kernels.cu"]
        with tempfile.TemporaryDirectory(prefix="dlhub-") as folder:
            Path(folder, "kernels.cu").write_text(source)
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if done.returncode:
                raise self._failure(done.stdout + done.stderr)
            return DeviceCode(Path(folder, "kernels.fatbin").read_bytes(), version=self.version)


def capability_of(architecture: str) -> int:
    """90 for sm_90 and sm_90a, and 0 for a name with no number."""
    return int(re.sub(r"\D", "", architecture) or 0)


def _strings(texts: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
