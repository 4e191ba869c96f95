"""`set_num_threads` and `get_num_threads`."""

import numbers

from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.extension import _native
from dlhub._base.limits import MAX_THREADS


def set_num_threads(n: int) -> None:
    """Let each kernel, model and repacking use up to `n` threads, the caller's among them.

    It holds for the whole process, and changes no result.
    """
    is_integer = isinstance(n, numbers.Integral) and not isinstance(n, bool)
    if not is_integer or not 1 <= n <= MAX_THREADS:
        raise ArgumentError(
            f"n must be an integer from 1 to {MAX_THREADS}, got "
            f"{n if is_integer else type_name(n)}. Pass 1 to run on the calling thread alone"
        )
    _native.set_thread_limit(int(n))


def get_num_threads() -> int:
    """How many threads a kernel, a model or a repacking may use.

    The default is TVM_NUM_THREADS, else OMP_NUM_THREADS, else the CPUs that the process may use.
    """
    return _native.thread_limit()
