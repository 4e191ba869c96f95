"""Lowering a kernel call so that each device runs it on its own shards.

Where a mesh's axes are explicit, the operands' types say how they are sharded, and `shard_map` does
it. Otherwise only XLA knows, and it calls back while it partitions the program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from dlhub._base.aliases import Array, Context, Result
from dlhub._kernels.derivations import NotDerivableError
from dlhub._signatures.binding import ArrayType
from dlhub._transforms.sharding import Layout, Partition, splits_of
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._jax._meshes import divides, layout_of_spec, layout_on, spec_of
from dlhub.adapters._private_apis import attempt

_Lowering = Callable[..., list[jax.Array]]


class Partitioner:
    """The partitions of one kernel call, whose arrays have these `types`."""

    def __init__(self, traced: TracedCall, types: dict[int, ArrayType]) -> None:
        self._traced, self._types = traced, types

    def on(self, mesh: Any, layouts: Sequence[Layout]) -> Partition:
        return Partition(self._traced, self._types, layouts, functools.partial(divides, mesh))

    def by_types(self, avals: Sequence[Any]) -> Partition | None:
        """The partition along a mesh's explicit axes. None if no operand has any."""
        if (mesh := explicit_mesh(avals)) is None:
            return None
        return self.on(mesh, [layout_of_spec(each.sharding.spec, each.ndim) for each in avals])

    def lowering(self, context: Context, whole: _Lowering) -> _Lowering:
        """What to trace for the call. `whole` makes it on whole arrays, which XLA gathers."""
        if partition := self.by_types(context.avals_in):
            return _mapped(partition, explicit_mesh(context.avals_in))
        # Inside shard_map it has neither, and each operand is a shard already.
        devices = getattr(context.module_context.axis_context, "device_assignment", None) or ()
        mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)
        if len(devices) < 2 or mesh is None or (rule := self._rule(context)) is None:
            return whole
        return self._left_to_xla(context, rule)

    def _rule(self, context: Context) -> SdyShardingRule | None:
        """Which axes go together, so that XLA carries a sharding through the call, both ways."""
        try:
            splits = splits_of(self._traced)
        except NotDerivableError:
            return None
        inputs = {at: f"split{i}" for i, split in enumerate(splits) for at in split.inputs}
        outputs = {at: f"split{i}" for i, split in enumerate(splits) for at in split.outputs}

        def mappings(
            kind: str, named: dict[tuple[int, int], str], positions: list[int], avals: Sequence[Any]
        ) -> tuple[ArrayMapping, ...]:
            return tuple(
                ArrayMapping(*(named.get((i, a), f"{kind}{i}_{a}") for a in range(aval.ndim)))
                for i, aval in zip(positions, avals, strict=True)
            )

        operands = mappings("in", inputs, self._traced.positions, context.avals_in)
        results = mappings("out", outputs, self._traced.output_positions, context.avals_out)
        return SdyShardingRule(operands, results) if splits else None

    def _left_to_xla(self, context: Context, rule: SdyShardingRule) -> _Lowering:
        # XLA lowers the pieces' code in a module of its own, and drops what that keeps alive.
        kept: list[object] = []
        context.module_context.add_host_callback(lambda: kept)

        def decide(mesh: Mesh, operands: Sequence[Any], _: object) -> tuple[Any, ...]:
            partition = self.on(mesh, [layout_on(mesh, o.sharding, o.ndim) for o in operands])

            def on_pieces(*pieces: Array) -> Result:
                return _keep.bind(*_run(partition, *pieces), add=lambda each: kept.append(each))

            outputs, inputs = (
                [NamedSharding(mesh, spec_of(layout)) for layout in layouts]
                for layouts in (partition.outputs, partition.inputs)
            )
            return mesh, on_pieces, outputs, tuple(inputs)

        # On several devices XLA only takes this function's types, so it needs no kernel compiled.
        call = custom_partitioning(
            lambda *_: [jax.numpy.zeros(aval.shape, aval.dtype) for aval in context.avals_out]
        )
        call.def_partition(
            decide, lambda *args: decide(*args)[2], decode_shardings=False, sharding_rule=rule
        )
        lowering: _Lowering = call
        return lowering


def explicit_mesh(avals: Sequence[Any]) -> Any:
    """The mesh of the first whose type says that it is sharded, or None."""
    return next((each.sharding.mesh for each in avals if any(each.sharding.spec)), None)


def _run(partition: Partition, *pieces: Array) -> list[jax.Array]:
    pairs = zip(partition.run(pieces), partition.sums, strict=True)
    return [jax.lax.psum(piece, axes) if axes else piece for piece, axes in pairs]


def _mapped(partition: Partition, mesh: Any) -> _Lowering:
    return jax.shard_map(
        functools.partial(_run, partition),
        mesh=mesh,
        in_specs=tuple(map(spec_of, partition.inputs)),
        out_specs=list(map(spec_of, partition.outputs)),
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )


def ask_for_devices(primitive: Primitive) -> None:
    """Have JAX give the devices to a primitive's lowering. Without them, XLA gathers."""

    def register() -> None:
        from jax._src import dispatch

        dispatch.prim_requires_devices_during_lowering.add(primitive)

    attempt(register)


def _lower_keep(context: Context, *operands: Any, add: Callable[[object], None]) -> Any:
    add(context.module_context.host_callbacks)
    return operands


_keep = Primitive("dlhub_keep")
"""The identity. It gives `add` the list of what the module that it is lowered in keeps alive."""
_keep.multiple_results = True
_keep.def_abstract_eval(lambda *avals, add: avals)
mlir.register_lowering(_keep, _lower_keep)
