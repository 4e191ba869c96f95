"""A checksum of tensors' memory, to tell whether they have changed.

torch's version counters miss a write through `.data`, NumPy or another framework.
"""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from dlhub.adapters._torch._captures import address_of, bytes_of
from dlhub.adapters._torch._generators import to_bytes

CHECKSUM_BYTES = 4
_ROW_BYTES = 4 * 1021  # a prime count of words, so that a tensor's rows seldom line up with these


def checksum(tensors: Iterable[Tensor]) -> bytes:
    """Of the whole of their storages. A few KiB of each reach the host."""
    total = 0
    for tensor in {address_of(each): each for each in tensors if not each.is_meta}.values():
        for part in _folded(bytes_of(tensor)):
            total = zlib.crc32(to_bytes(part), total)
    return total.to_bytes(CHECKSUM_BYTES)


def _folded(memory: Tensor) -> list[Tensor]:
    """The sum of its rows of words, and its last row or two.

    Those are kept whole, since an even count of changed signs would cancel in a sum.
    """
    end = (len(memory) // _ROW_BYTES - 1) * _ROW_BYTES
    if end <= 0:
        return [memory]
    words = memory[:end].view(-1, _ROW_BYTES).view(torch.int32)
    return [words.sum(0, dtype=torch.int32).view(torch.uint8), memory[end:]]
