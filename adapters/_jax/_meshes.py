"""JAX's shardings, as layouts and back."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dlhub._base.aliases import Array, Nested
from dlhub._exchange.containers import open_container
from dlhub._exchange.trees import Tree
from dlhub._transforms.sharding import Layout, MeshAxes


def mesh_of(array: Array) -> Mesh | None:
    """The mesh of an array that has values on several devices; else None."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return None
    sharding = array.sharding
    is_spread = isinstance(sharding, NamedSharding) and sharding.num_devices > 1
    return sharding.mesh if is_spread and not array.is_deleted() else None  # type: ignore[attr-defined]


def replicated(value: Nested, mesh: Mesh) -> Nested:
    """`value`, with each JAX array on all of the mesh, so that it combines with sharded ones."""
    tree = Tree("the result", value, open_container, lambda leaf: isinstance(leaf, jax.Array))
    everywhere = NamedSharding(mesh, PartitionSpec())
    return tree.with_arrays(jax.device_put([tree.leaves[i] for i in tree.arrays], everywhere))


def spec_of(layout: Layout) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def layout_of_spec(spec: PartitionSpec, rank: int) -> Layout:
    entries = [*spec, *[None] * (rank - len(spec))]
    return tuple(
        each if isinstance(each, tuple) else (each,) * (each is not None) for each in entries
    )


def layout_on(mesh: Mesh, sharding: jax.sharding.Sharding, rank: int) -> Layout:
    """The layout of any sharding of XLA's. An axis that the mesh's can't describe counts as whole.

    That is so where a reshape has cut one mesh axis in two.
    """
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    starts = np.array([[each.start or 0 for each in slices[d]] for d in mesh.devices.flat], int)
    places = np.indices(mesh.devices.shape).reshape(len(mesh.axis_names), -1)
    layout = []
    for start in starts.T:
        # How far the piece moves with one step along each mesh axis.
        grid = start.reshape(mesh.devices.shape)
        steps = {i: grid.take(1, i).flat[0] for i, size in enumerate(grid.shape) if size > 1}
        axes = sorted(filter(steps.get, steps), key=steps.__getitem__, reverse=True)
        sizes = [grid.shape[i] for i in axes]
        piece = np.ravel_multi_index(tuple(places[axes]), sizes) if axes else 0
        is_described = (start == piece * (mesh.size // math.prod(sizes))).all()
        layout.append(tuple(mesh.axis_names[i] for i in axes) if is_described else ())
    return tuple(layout)


def divides(mesh: Mesh, size: int, axes: MeshAxes) -> bool:
    """Whether the pieces are equal. XLA would pad the last, and a kernel would read the padding."""
    return size % math.prod(mesh.shape[axis] for axis in axes) == 0
