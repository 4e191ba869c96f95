"""What `xp` adds to NumPy for loops and gradients."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dlhub._compiler.ops import elementwise, functions
from dlhub._compiler.tracing.authors import Unsupported
from dlhub._compiler.tracing.recurrences import Carry, Slice, scanned, stand_in
from dlhub.xp._array import Array
from dlhub.xp._current import context, in_a_step
from dlhub.xp._dispatch import implements
from dlhub.xp._dtypes import held, is_float
from dlhub.xp._numbers import expression, is_number
from dlhub.xp._operands import as_array, lengths, mismatch
from dlhub.xp._shapes import broadcast_to, moveaxis


def stop_gradient(x: Any) -> Any:
    """`x`, with no derivative."""
    given = as_array(x)
    if not is_float(given.dtype):
        return given.copy()
    dtype = held(given.dtype)
    return Array(
        elementwise.apply(context(), functions.detached, given.tensor, dtype=dtype), given.dtype
    )


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """A loop along the first axis of `xs`, as `jax.lax.scan`. That axis stays symbolic.

    Args:
        step: `carry, y = step(carry, x)`. It is traced once, and keeps the carry's dtype and shape.
        init: The first carry. A Python number takes the dtype and the shape that `step` gives it.
        xs: What the `x` are slices of. It, the carry and `y` may each be a tuple, and `y` None.
        reverse: Whether to go from the last slice to the first.

    Returns:
        The last carry, and the `y` stacked in the order of `xs`.
    """
    order = slice(None, None, -1 if reverse else 1)
    wholes = [as_array(each)[order] for each in _leaves(xs)]
    for each in wholes:
        if each.shape[0] != wholes[0].shape[0]:
            raise mismatch("the arrays of a scan must be equally long", wholes[0], each)
    slices = [Slice(x.tensor, stand_in(lengths(x.shape[1:]), held(x.dtype), "x")) for x in wholes]

    def run(carry: list[Any]) -> tuple[list[Array], Any]:
        with in_a_step():
            parts = [Array(s.part, x.dtype) for s, x in zip(slices, wholes, strict=True)]
            own = [Array(x.tensor, x.dtype) if isinstance(x, Array) else x for x in carry]
            after, y = step(_like(init, iter(own)), _like(xs, iter(parts)))
        if len(_leaves(after)) != len(carry):
            raise Unsupported("a scan's step changes the carry's structure", "Return it as it came")
        return [as_array(each) for each in _leaves(after)], y

    firsts = [each if is_number(each) else as_array(each) for each in _leaves(init)]
    if any(map(is_number, firsts)):
        firsts = [
            broadcast_to(as_array(first, found.dtype), found.shape) if is_number(first) else first
            for first, found in zip(firsts, run(firsts)[0], strict=True)
        ]
    befores = [Array(stand_in(x.tensor.shape, held(x.dtype), "carry"), x.dtype) for x in firsts]
    afters, y = run(befores)
    for first, after in zip(firsts, afters, strict=True):
        if first.dtype != after.dtype or first.shape != after.shape:
            raise Unsupported(
                f"a scan's step must keep the carry's type, got {first.dtype}{first.described()} "
                f"and then {after.dtype}{after.described()}",
                "Give init the dtype and the shape that the step returns",
            )
    carries = [
        Carry(*(x.tensor for x in each)) for each in zip(firsts, befores, afters, strict=True)
    ]
    results = [as_array(each) for each in _leaves(y)]
    length = expression(wholes[0].shape[0])
    lasts, stacks = scanned(length, carries, slices, [each.tensor for each in results])
    last = (Array(tensor, x.dtype) for tensor, x in zip(lasts, firsts, strict=True))
    ys = (Array(tensor, x.dtype)[order] for tensor, x in zip(stacks, results, strict=True))
    return _like(init, last), _like(y, ys)


@implements(np.apply_along_axis)
def _apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any, **named: Any) -> Any:
    """A scan with no carry has no loop: its step is computed for all rows at once."""
    axis = normalize_axis_index(axis, arr.ndim)
    *outer, length = (rows := moveaxis(arr, axis, -1)).shape
    flat = rows.copy().reshape(math.prod(outer), length)
    _, results = scan(lambda _, row: (None, as_array(func1d(row, *args, **named))), None, flat)
    own = range(len(outer), len(outer) + results.ndim - 1)
    results = results.copy().reshape(*outer, *results.shape[1:]) if arr.ndim > 1 else results[0]
    return moveaxis(results, own, range(axis, axis + len(own)))


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | list):
        return [leaf for each in tree for leaf in _leaves(each)]
    return [] if tree is None else [tree]


def _like(tree: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))([_like(each, leaves) for each in tree])
    return None if tree is None else next(leaves)
