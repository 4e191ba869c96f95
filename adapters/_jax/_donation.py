"""Keeping XLA from donating CUDA memory that it shares with another framework.

On a GPU, XLA writes over a donated buffer even if it doesn't own the memory, unless the buffer is
exported. So a shared array carries an export as a mark. An export keeps its buffer alive, so it
can't simply last as long as the buffer: when a marked array goes, the arrays that still show its
memory, such as those from `jax.device_put`, are found and marked in turn.
"""

import collections
import contextlib
import weakref
from dataclasses import dataclass

import jax

from dlhub._arrays.view import Shape, View, owner_of
from dlhub._base.aliases import Array
from dlhub._base.extension import _native


@dataclass
class _Export:
    """Exports of the buffers that may be over one shared array's memory."""

    capsules: list[object]
    address: int
    shape: Shape
    lease: "weakref.ref[object]"  # it lasts at least as long as the buffer that XLA imported


class _Mark:
    """An array's attribute. It may go on any thread, so it only joins the backlog of releases."""

    def __init__(self, export: _Export) -> None:
        self._export = export
        self._orphans, self._backlog = _orphans, _native.CUDA_BACKLOG  # globals may be gone at exit

    def __del__(self) -> None:
        self._orphans.exports.append(self._export)
        self._backlog.append(self._orphans)


class _Orphans:
    """The exports whose arrays have gone. One search of JAX's arrays serves them all."""

    def __init__(self) -> None:
        self.exports: collections.deque[_Export] = collections.deque()

    def hand_over(self) -> bool:
        by_shape: dict[Shape, list[_Export]] = {}
        with contextlib.suppress(IndexError):  # taking them singly is safe beside other threads
            while export := self.exports.popleft():
                if export.capsules:
                    by_shape.setdefault(export.shape, []).append(export)
        for array in jax.live_arrays("gpu") if by_shape else ():
            exports = by_shape.get(_shard_shape(array))
            if exports and not hasattr(array, "_dlhub_is_no_alias"):
                # It has no memory if another thread has just donated it, or it failed to compute.
                with contextlib.suppress(RuntimeError):
                    _mark_if_alias(array, exports)
        return True


_orphans = _Orphans()


def forbid_donation(array: Array, view: View) -> None:
    """Mark the array that JAX has just imported from `view`, which was lent to it."""
    if view.nbytes:
        array._dlhub_is_no_alias = True
        _mark(array, array, view.data_ptr, owner_of(view))


def _shard_shape(array: Array) -> Shape:
    """It is asked of every live array, so the usual case takes a short cut."""
    sharding, shape = array.sharding, array.aval.shape
    is_whole = type(sharding) is jax.sharding.SingleDeviceSharding
    found: Shape = shape if is_whole else sharding.shard_shape(shape)
    return found


def _mark_if_alias(array: Array, exports: list[_Export]) -> None:
    for shard in array.addressable_shards:
        address = shard.data.unsafe_buffer_pointer()
        for export in exports:
            if export.address == address and (lease := export.lease()) is not None:
                _mark(array, shard.data, address, lease)


def _mark(array: Array, shard: Array, address: int, lease: object) -> None:
    marks = array.__dict__.setdefault("_dlhub_marks", {})
    if (held := marks.get(key := (id(lease), address))) and held[0]() is lease:
        return
    # An export keeps its array alive, so it is made of a second one over the same buffer.
    with jax.ensure_compile_time_eval():
        twin: Array = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    twin._dlhub_is_no_alias = twin.addressable_data(0)._dlhub_is_no_alias = True
    capsules = [twin.__dlpack__(stream=shard.device.get_stream_for_external_ready_events())]
    # If the lease ends while this array lives, it is no alias but the memory's owner.
    reference = weakref.ref(lease, lambda _: capsules.clear())
    marks[key] = reference, _Mark(_Export(capsules, address, shard.shape, reference))
