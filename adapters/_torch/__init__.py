"""PyTorch.

Tracing and bridging are imported when first needed, since they register operators with torch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from dlhub._arrays.capabilities import ArrayFunction, NativeRoute
from dlhub._arrays.framework import Framework
from dlhub._base.aliases import Array, Result
from dlhub._transforms.flat_function import FlatFunction
from dlhub.adapters._private_apis import attempt
from dlhub.adapters._torch._adapter import (
    TorchAdapter,
    TorchReader,
    TorchReceiver,
    TorchStreams,
    report,
)
from dlhub.adapters._torch._modes import autocast, is_traced
from dlhub.adapters._torch._probe import Probe, find_probe
from dlhub.kernels._arguments import Invocation
from dlhub.kernels._kernel import Kernel


class TorchTransforms:
    """torch's `Tracing`, `Differentiation` and `HiddenState`."""

    is_traced, autocast = staticmethod(is_traced), staticmethod(autocast)

    def vmap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        from dlhub.adapters._torch import _batching

        return _batching.mapped(function)

    def call_kernel(self, kernel: Kernel, invocation: Invocation) -> Result:
        from dlhub.adapters._torch import _kernels

        return _kernels.call_traced(kernel, invocation)

    def call_bridged(self, function: FlatFunction, arrays: list[Array]) -> list[Array]:
        from dlhub.adapters._torch import _bridge

        return _bridge.call_bridged(function, arrays)

    def differentiate(
        self, function: ArrayFunction, arrays: list[Array], wanted: list[bool]
    ) -> tuple[list[Array], ArrayFunction]:
        from dlhub.adapters._torch import _bridge

        return _bridge.differentiate(function, arrays, wanted)

    def recording(self, arrays: list[Array]) -> AbstractContextManager[list[Array]]:
        from dlhub.adapters._torch import _bridge

        return _bridge.recording(arrays)

    def replaying(
        self, function: object, arrays: list[Array], state: list[Array]
    ) -> AbstractContextManager[None]:
        from dlhub.adapters._torch import _bridge

        return _bridge.replaying(function, arrays, state)


def torch_framework(probe: Probe | None, obstacle: str = "") -> Framework:
    adapter, transforms = TorchAdapter(probe), TorchTransforms()
    return Framework(
        adapter,
        reader=TorchReader(adapter),
        receiver=TorchReceiver(adapter),
        streams=TorchStreams(adapter),
        route=NativeRoute(adapter.route, obstacle=obstacle),
        tracing=transforms,
        differentiation=transforms,
        hidden_state=transforms,
        report=report,
    )


FRAMEWORK = torch_framework(*attempt(find_probe))
