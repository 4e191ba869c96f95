"""The weights of a library's models, which follow the shared library in its file.

    the shared library | zeros, up to a multiple of 64 bytes | the weights | the trailer

The system's loader never sees them. Inside the library they would be copied as it is linked and as
it is loaded, and over 2 GiB they would put its data out of its code's reach.
"""

import contextlib
import mmap
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeAlias

import numpy as np

from dlhub._kernels.program import TVM_ALIGNMENT

Bytes: TypeAlias = bytes | memoryview
Block: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.uint8]]

_MAGIC = b"dlhub weights\0\0\0"
_TRAILER = struct.Struct("<QQ16s")  # the sizes of the shared library and of the weights
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def file_pieces(code: bytes, weights: Iterable[Bytes] | None) -> Iterator[Bytes]:
    """A library's file, piece by piece. Each of `weights` starts on a multiple of 64 bytes."""
    yield code
    if weights is not None:
        yield _padding(len(code))
        size = 0
        for weight in weights:
            size += len(weight) + len(padding := _padding(len(weight)))
            yield weight
            del weight  # before the next one is made
            yield padding
        yield _TRAILER.pack(len(code), size, _MAGIC)


def read_code(file: BinaryIO) -> tuple[bytes, int | None]:
    """The shared library, and the size of the weights after it, or None if there is no trailer."""
    end = file.seek(0, os.SEEK_END)
    file.seek(max(end - _TRAILER.size, 0))
    code_size, size, magic = _TRAILER.unpack(file.read(_TRAILER.size).ljust(_TRAILER.size))
    file.seek(0)
    if magic != _MAGIC or code_size + len(_padding(code_size)) + size + _TRAILER.size != end:
        return file.read(), None
    return file.read(code_size), size


def read_weights(file: BinaryIO, code: bytes, size: int) -> Block:
    """The weights in aligned memory. Raises OSError.

    A file that no one may write is mapped, so processes share it. Any other is copied, since it
    may be overwritten while its models are in use.
    """
    start = len(code) + len(_padding(len(code)))
    with contextlib.suppress(OSError):  # a pickle's has no descriptor, and some can't be mapped
        if not os.fstat(file.fileno()).st_mode & _WRITABLE:
            mapped = mmap.mmap(file.fileno(), start + size, access=mmap.ACCESS_READ)
            return np.frombuffer(mapped, np.uint8)[start:]
    memory = np.empty(size + TVM_ALIGNMENT, np.uint8)
    block = memory[-memory.ctypes.data % TVM_ALIGNMENT :][:size]
    file.seek(start)
    if file.readinto(block) != size:  # type: ignore[attr-defined]
        raise OSError(0, "it changed while it was read")
    return block


def _padding(size: int) -> bytes:
    return bytes(-size % TVM_ALIGNMENT)
