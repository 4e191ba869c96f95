"""The instruction set extensions that compiled code may use, and those that this CPU has."""

import functools
import platform
import re
from collections.abc import Iterable
from pathlib import Path

# LLVM's name for each extension that it generates code for, and Linux's.
_X86 = {
    **{name: name for name in ("avx", "avx2", "bmi2", "f16c", "fma", "fma4", "gfni", "movbe")},
    **{name: name for name in ("popcnt", "sse4a", "ssse3", "tbm", "xop")},
    **{f"avx512{n}": f"avx512{n}" for n in ("bw", "cd", "dq", "f", "ifma", "vbmi", "vl")},
    **{f"avx512{n}": f"avx512_{n}" for n in ("bf16", "bitalg", "fp16", "vbmi2", "vnni")},
    **{f"amx-{name}": f"amx_{name}" for name in ("bf16", "int8", "tile")},
    "avx512vpopcntdq": "avx512_vpopcntdq",
    "avxvnni": "avx_vnni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}
_ARM = {
    **{name: name for name in ("bf16", "i8mm", "sme", "sve", "sve2")},
    "dotprod": "asimddp",
    "fp16fml": "asimdfhm",
    "fullfp16": "asimdhp",
    "lse": "atomics",
    "rdm": "asimdrdm",
}
_FLAGS = _X86 | _ARM


def extensions(features: Iterable[str]) -> tuple[str, ...]:
    """Those of LLVM's `features` that are instructions, not tuning."""
    return tuple(sorted(_FLAGS.keys() & set(map(str, features))))


def missing(features: Iterable[str]) -> list[str]:
    """The extensions among `features` that this CPU lacks, by what Linux says."""
    return [name for name in extensions(features) if _FLAGS[name] not in _host_flags()]


def is_this_architecture(triple: str) -> bool:
    return _architecture(triple.partition("-")[0]) == _architecture(platform.machine())


def _architecture(name: str) -> str:
    return name.replace("arm64", "aarch64")


@functools.cache
def _host_flags() -> frozenset[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return frozenset(line[1].split() if line else ())
