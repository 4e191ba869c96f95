"""JAX.

Tracing and bridging are imported when first needed, since they register primitives with JAX.
"""

from collections.abc import Callable

import jax
from jax.extend.core import get_opaque_trace_state

from dlhub._arrays.capabilities import ArrayFunction, NativeRoute, Precompiled
from dlhub._arrays.framework import Framework
from dlhub._base.aliases import Array, Nested, Result
from dlhub._kernels.arguments import Invocation
from dlhub._kernels.kernel import Kernel
from dlhub._transforms.flat_function import FlatFunction
from dlhub.adapters._jax import _determinism
from dlhub.adapters._jax._adapter import (
    JaxAdapter,
    JaxReader,
    JaxReceiver,
    JaxStreams,
    QuickDLPack,
    find_quick_dlpack,
    import_publicly,
    is_concrete,
    is_made_natively,
    report,
)
from dlhub.adapters._jax._meshes import mesh_of, replicated
from dlhub.adapters._private_apis import attempt

with jax.core.eval_context():
    _NO_TRANSFORM = get_opaque_trace_state()


class JaxTransforms:
    """JAX's `Tracing` and `Differentiation`."""

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def is_staging(self) -> bool:
        return get_opaque_trace_state() != _NO_TRANSFORM and self.is_traced(jax.lax.iota(int, 1))

    def vmap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return jax.vmap(function)

    def zeros_like(self, array: Array) -> Array:
        return jax.numpy.zeros_like(array)

    def autocast(self, arrays: list[Array]) -> list[Array]:
        return arrays

    def call_kernel(self, kernel: Kernel, invocation: Invocation) -> Result:
        from dlhub.adapters._jax import _kernels

        return _kernels.call_traced(kernel, invocation)

    def call_bridged(self, function: FlatFunction, arrays: list[Array]) -> list[Array]:
        from dlhub.adapters._jax import _bridge

        return _bridge.call_bridged(function, arrays)

    def differentiate(
        self, function: ArrayFunction, arrays: list[Array], wanted: list[bool]
    ) -> tuple[list[Array], ArrayFunction]:
        from dlhub.adapters._jax import _pullbacks

        return _pullbacks.differentiate(function, arrays, wanted)

    def precompiled(self, name: str, function: Callable[..., Result]) -> Precompiled | None:
        from dlhub.adapters._jax._pullbacks import CompiledPullbacks, is_jitted

        return CompiledPullbacks(name, function) if is_jitted(function) else None


class JaxSharding:
    """JAX's `Sharding`."""

    def is_sharded(self, array: Array) -> bool:
        return mesh_of(array) is not None

    def plan_call(self, kernel: Kernel, invocation: Invocation) -> object:
        from dlhub.adapters._jax._shards import ShardedCall

        return ShardedCall(kernel, invocation)

    def beside(self, results: Nested, array: Array) -> Nested:
        return replicated(results, array.sharding.mesh)


def jax_framework(quick: QuickDLPack | None, obstacle: str = "") -> Framework:
    adapter = JaxAdapter(quick.to_array if quick else import_publicly)
    transforms = JaxTransforms()
    return Framework(
        adapter,
        reader=JaxReader(adapter),
        receiver=JaxReceiver(adapter),
        streams=JaxStreams(adapter),
        route=NativeRoute(
            adapter.route,
            reads=is_concrete,
            makes=is_made_natively,
            export_on=quick.export_on if quick else None,
            adopt=quick.adopt if quick else None,
            obstacle=obstacle,
        ),
        tracing=transforms,
        differentiation=transforms,
        sharding=JaxSharding(),
        report=report,
    )


_determinism.connect()
FRAMEWORK = jax_framework(*attempt(find_quick_dlpack))
