"""A kernel call on sharded arrays outside `jit`: one ordinary call for each device."""

import math

import jax
from jax.sharding import Mesh, NamedSharding

from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Array, Result
from dlhub._base.errors import Error
from dlhub._exchange.report import Plan
from dlhub._kernels.arguments import Invocation, arrays_in
from dlhub._kernels.call import Call
from dlhub._kernels.kernel import Kernel
from dlhub._transforms.sharding import Layout, MeshAxes, Partition
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._jax._kernels import prepare
from dlhub.adapters._jax._meshes import layout_of_spec, mesh_of, replicated, spec_of


class ShardedCall:
    """One call, of which some array is on a mesh."""

    def __init__(self, kernel: Kernel, invocation: Invocation) -> None:
        self._invocation, given = invocation, list(arrays_in(invocation))
        meshes = [mesh for array, _ in given if (mesh := mesh_of(array)) is not None]
        self._mesh = meshes[0]
        self._plan: tuple[TracedCall, list[Array], Partition] | None = None
        first = max((framework for _, framework in given), key=lambda each: each.precedence)
        if first is not framework_named("jax") or len(set(meshes)) > 1:
            return
        try:
            traced, operation, arrays = prepare(kernel, invocation)
        except Error:  # as for `to=`. The ordinary call gathers, or says what is wrong.
            return
        partition = operation.partitioner.on(self._mesh, list(map(_layout, arrays)))
        copy = traced.core.copy if invocation.copy is None else invocation.copy
        if copy is not False or not partition.moves_data:
            self._plan = traced, arrays, partition

    def explain(self) -> Plan:
        return self._plan[2].explain("jax") if self._plan else Call(self._invocation).explain()

    def run(self) -> Result:
        if self._plan is None or self._plan[2].obstacle:
            # Code that dlhub can't read runs once, and not on every device.
            result = Call(self._invocation).run()
            return result if self._invocation.to is not None else replicated(result, self._mesh)
        (traced, arrays, partition), mesh = self._plan, self._mesh
        placed = jax.device_put(arrays, [_sharding(mesh, each) for each in partition.inputs])
        shards = [{each.device: each.data for each in array.addressable_shards} for array in placed]
        pieces = [partition.run([each[device] for each in shards]) for device in shards[0]]
        columns = zip(zip(*pieces, strict=True), partition.outputs, partition.sums, strict=True)
        return traced.rebuild([_assembled(mesh, *each) for each in columns])


def _layout(array: Array) -> Layout:
    return layout_of_spec(array.sharding.spec if mesh_of(array) else jax.P(), array.ndim)


def _sharding(mesh: Mesh, layout: Layout) -> NamedSharding:
    return NamedSharding(mesh, spec_of(layout))


def _assembled(mesh: Mesh, pieces: tuple[Array, ...], layout: Layout, sums: MeshAxes) -> Array:
    """One array from the devices' pieces. The terms of a sum are laid along a new axis first."""
    if sums:
        terms = _assembled(mesh, tuple(_with_axis(each) for each in pieces), (sums, *layout), ())
        return jax.jit(_total, out_shardings=_sharding(mesh, layout))(terms)
    sizes = zip(pieces[0].shape, layout, strict=True)
    shape = tuple(size * math.prod(mesh.shape[axis] for axis in axes) for size, axes in sizes)
    return jax.make_array_from_single_device_arrays(shape, _sharding(mesh, layout), list(pieces))


def _with_axis(piece: Array) -> Array:
    with jax.set_mesh(None):  # it is on one device
        return piece[None]


def _total(terms: Array) -> Array:
    return terms.sum(0)
