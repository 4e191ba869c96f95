"""Has dlhub's CUDA kernels follow XLA's flags for determinism, which hold for the whole process."""

import os
import re

from dlhub._cuda import determinism

_FLAGS = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=(true|1))?(\s|$)", re.I
)


def connect() -> None:
    if _FLAGS.search(os.environ.get("XLA_FLAGS", "")):
        determinism.require()
