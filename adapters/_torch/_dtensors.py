"""A kernel call on DTensors: each process makes an ordinary call on its own shards.

Autograd sees only the whole call, and its gradient is another call of this kind.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Array, Result
from dlhub._base.errors import ArgumentError, ExchangeError, type_name
from dlhub._exchange.report import Plan
from dlhub._kernels.arguments import Invocation
from dlhub._kernels.kernel import Kernel
from dlhub._transforms.sharding import Layout, MeshAxes, Partition
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch._holders import awaited
from dlhub.adapters._torch._numbers import with_tensors_for_numbers
from dlhub.adapters._torch._operators import predict


class ShardedCall:
    """One call, of which some array is a DTensor."""

    def __init__(self, kernel: Kernel, invocation: Invocation) -> None:
        traced, arrays = TracedCall.of(kernel, with_tensors_for_numbers(invocation))
        traced.check_recordable("DTensor")
        first = next(each for each in arrays if isinstance(each, DTensor))
        traced.check_target(invocation.to, framework_named("torch"), str(first.device))
        self._traced, self._mesh = traced, first.device_mesh
        self._arrays = list(map(self._on_mesh, traced.positions, arrays))
        self._types = predict(traced, self._arrays, [each.shape for each in self._arrays])
        self._partition = Partition(traced, self._types, list(map(_layout, self._arrays)))
        copy = traced.core.copy if invocation.copy is None else invocation.copy
        if copy is False and self._partition.moves_data:
            step = next(step for step in self.explain().steps if step.copies)
            raise ExchangeError(
                f"{traced.core.name}: {step.name} must be copied, but copy=False: {step.reason}. "
                f"Allow the copy, or {step.remedy}"
            )

    def _on_mesh(self, position: int, array: Array) -> DTensor:
        """As in torch's own operators, only a 0-d tensor is taken to be the same everywhere."""
        if isinstance(array, DTensor) and array.device_mesh == self._mesh:
            return array
        if isinstance(array, Tensor) and not isinstance(array, DTensor) and array.ndim == 0:
            return DTensor.from_local(array, self._mesh, self._placements(()))
        raise ArgumentError(
            f"{self._traced.subject(position)} must be a DTensor on the other arrays' mesh, got "
            f"{'one on another' if isinstance(array, DTensor) else type_name(array)}. "
            "Make it one with distribute_tensor"
        )

    def explain(self) -> Plan:
        return self._partition.explain("torch")

    def run(self) -> Result:
        traced, partition = self._traced, self._partition
        placed = [
            array.redistribute(self._mesh, self._placements(layout))
            for array, layout in zip(self._arrays, partition.inputs, strict=True)
        ]
        pieces = [awaited(each.to_local()) for each in placed]
        found = zip(partition.run(pieces), partition.outputs, partition.sums, strict=True)
        results = {}
        for position, (piece, layout, sums) in zip(traced.result_positions, found, strict=True):
            result = self._assembled(position, piece, self._placements(layout, sums))
            if position in traced.written:
                index = traced.positions.index(position)
                result = _updated(self._arrays[index], result, piece is pieces[index])
            results[position] = result
        return traced.rebuild([results[position] for position in traced.output_positions])

    def _placements(self, layout: Layout, sums: MeshAxes = ()) -> Sequence[Placement]:
        found: dict[object, Placement] = dict.fromkeys(sums, Partial())
        found |= {dim: Shard(axis) for axis, dims in enumerate(layout) for dim in dims}
        return [found.get(dim, Replicate()) for dim in range(self._mesh.ndim)]

    def _assembled(self, position: int, piece: Tensor, placements: Sequence[Placement]) -> DTensor:
        is_cut = any(each.is_shard() for each in placements)  # and perhaps unevenly
        whole = torch.empty(self._types[position].shape if is_cut else piece.shape, device="meta")
        return DTensor.from_local(
            piece, self._mesh, placements, shape=whole.shape, stride=whole.stride()
        )


def _layout(array: DTensor) -> Layout:
    """A placement that isn't a plain `Shard` is given up, as `Partial` must be."""
    cuts = [each.dim if type(each) is Shard else None for each in array.placements]
    return tuple(
        tuple(dim for dim, cut in enumerate(cuts) if cut == axis) for axis in range(array.ndim)
    )


def _updated(given: DTensor, result: DTensor, is_in_place: bool) -> DTensor:
    if is_in_place and given.placements == result.placements:
        torch.autograd.graph.increment_version(given)
    else:
        given.copy_(result.redistribute(given.device_mesh, given.placements))
    return given
