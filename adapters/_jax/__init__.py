"""JAX.

Tracing and bridging are imported when first needed, since they register primitives with JAX.
"""

from collections.abc import Callable

import jax

from dlhub._arrays.capabilities import ArrayFunction, NativeRoute
from dlhub._arrays.framework import Framework
from dlhub._base.aliases import Array, Result
from dlhub._transforms.flat_function import FlatFunction
from dlhub.adapters._jax._adapter import (
    JaxAdapter,
    JaxReader,
    JaxReceiver,
    JaxStreams,
    adopt,
    export_on,
    find_quick_import,
    is_made_natively,
    is_routed,
    report,
)
from dlhub.kernels._arguments import Invocation
from dlhub.kernels._kernel import Kernel


class JaxTransforms:
    """JAX's `Tracing` and `Differentiation`."""

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def call_kernel(self, kernel: Kernel, invocation: Invocation) -> Result:
        from dlhub.adapters._jax import _kernels

        return _kernels.call_traced(kernel, invocation)

    def call_bridged(self, function: FlatFunction, arrays: list[Array]) -> list[Array]:
        from dlhub.adapters._jax import _bridge

        return _bridge.call_bridged(function, arrays)

    def differentiate(
        self, function: ArrayFunction, arrays: list[Array], wanted: list[bool]
    ) -> tuple[list[Array], ArrayFunction]:
        from dlhub.adapters._jax import _bridge

        return _bridge.differentiate(function, arrays, wanted)


def jax_framework(quick_import: Callable[..., Array] | None) -> Framework:
    adapter, transforms = JaxAdapter(quick_import), JaxTransforms()
    return Framework(
        adapter,
        reader=JaxReader(adapter),
        receiver=JaxReceiver(adapter),
        streams=JaxStreams(adapter),
        route=NativeRoute(
            adapter.route, reads=is_routed, makes=is_made_natively, export_on=export_on, adopt=adopt
        ),
        tracing=transforms,
        differentiation=transforms,
        report=report,
    )


FRAMEWORK = jax_framework(find_quick_import())
