"""Keeps what a step of the compiler has worked out in the disk cache, for later processes.

A step qualifies if its result depends only on what goes into its key. Refusals aren't kept.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from dlhub._base.interrupts import keeping_interrupts
from dlhub._compiler.keys import step_key
from dlhub._compiler.tir.aliases import IrNode
from dlhub._libraries import cache

_Result = TypeVar("_Result")


def remembered(compute: Callable[[], _Result], program: IrNode, *settings: object) -> _Result:
    """`compute()`, which is a function of `program` and of `settings`. The first names the step."""
    key = step_key(program, *settings)
    result: _Result | None = recall(key)
    if result is None:
        keep(key, result := compute())
    return result


def recall(key: str | None) -> Any:
    """What was kept under `key`, or None."""
    if key is None or (content := cache.read(key)) is None:
        return None
    # TVM can't read all that it writes, such as a subnormal float64.
    with contextlib.suppress(Exception), keeping_interrupts():
        return pickle.loads(content)
    return None


def keep(key: str | None, result: object) -> None:
    if key is not None:
        with contextlib.suppress(Exception), keeping_interrupts():
            cache.write(key, pickle.dumps(result))
