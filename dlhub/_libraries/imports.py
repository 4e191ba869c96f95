"""The tree of modules that a TVM library carries beside its machine code, as tvm_ffi stores it."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

SYMBOL = "__tvm_ffi__library_bin"
LIBRARY, EXECUTABLE, CUDA = "_lib", "relax.VMExecutable", "cuda"
_COUNT = struct.Struct("<Q")


class Module(NamedTuple):
    """One node of the tree: a serialized TVM module, and the indices of those that it imports."""

    kind: str
    content: bytes | memoryview = b""  # LIBRARY has none: it is the machine code itself
    imports: Sequence[int] = ()


def pack(modules: Sequence[Module]) -> bytes:
    """The first module is the root."""
    starts = itertools.accumulate((len(module.imports) for module in modules), initial=0)
    parts = [_numbers(list(starts)), _numbers([i for module in modules for i in module.imports])]
    for module in modules:
        parts.append(counted(module.kind.encode()))
        if module.kind != LIBRARY:
            parts.append(counted(module.content))
    return counted(b"".join(parts))


def unpack(data: bytes | memoryview) -> list[Module]:
    """Raises ValueError or struct.error if `data` is damaged."""
    rest = memoryview(data)[_COUNT.size :]

    def take(width: int) -> memoryview:
        nonlocal rest
        end = _COUNT.size + _COUNT.unpack_from(rest)[0] * width
        if end > len(rest):
            raise ValueError("a module runs past the end")
        taken, rest = rest[_COUNT.size : end], rest[end:]
        return taken

    starts, children = ([n for (n,) in _COUNT.iter_unpack(take(_COUNT.size))] for _ in range(2))
    modules = []
    for start, stop in itertools.pairwise(starts):
        kind = str(take(1), "utf-8")
        modules.append(Module(kind, b"" if kind == LIBRARY else take(1), children[start:stop]))
    return modules


def counted(content: bytes | memoryview) -> bytes:
    return _COUNT.pack(len(content)) + content


def _numbers(values: Sequence[int]) -> bytes:
    return b"".join(map(_COUNT.pack, [len(values), *values]))
