"""Compares a scheduled kernel with the same one as it is written."""

import platform

import numpy as np

import dlhub
from dlhub._libraries import cpu
from support.guarded import guarded

_LEVELS = {"x86-64": [], "x86-64-v3": ["avx2", "fma"], "x86-64-v4": ["avx512f", "avx512vl"]}
TARGETS = [
    "native",
    *(
        {"kind": "llvm", "mcpu": level}
        for level, needs in _LEVELS.items()
        if platform.machine() == "x86_64" and not cpu.missing(needs)
    ),
]
"""Each width of vector that this CPU can run."""


def assert_as_written(scheduled, written, inputs):
    """The same values at any thread count, with no access before or after any array."""
    expected = written(*inputs)
    for threads, at_end in ((1, False), (3, True)):
        dlhub.set_num_threads(threads)
        out = guarded(np.full_like(expected, 77), at_end=at_end)
        scheduled(*(guarded(array, at_end=at_end) for array in inputs), out=out)
        np.testing.assert_array_equal(_comparable(out), _comparable(expected))


def _comparable(array):
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
