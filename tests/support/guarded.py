"""Arrays that lie against a page that can't be touched, so that a stray access is a crash."""

import ctypes
import mmap

import numpy as np

_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(array, *, at_end):
    """A copy of `array` that ends at such a page, or else starts at one."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + room):
        assert _mprotect(memory.ctypes.data + page, mmap.PAGESIZE, _NO_ACCESS) == 0
    start = mmap.PAGESIZE + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
