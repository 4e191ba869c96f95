"""The few functions of `scipy.special` that NumPy code leans on, and that aren't ufuncs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlhub.xp._control import stop_gradient
from dlhub.xp._operands import as_array
from dlhub.xp._reductions import logsumexp


def softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(_below_peak(x, axis))
    return terms / terms.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = _below_peak(x, axis)
    return shifted - logsumexp(shifted, axis, keepdims=True)


def _below_peak(x: Any, axis: Any) -> Any:
    return as_array(x) - stop_gradient(as_array(x).max(axis, keepdims=True))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
}
