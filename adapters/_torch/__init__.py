"""PyTorch.

Tracing and bridging are imported when first needed, since they register operators with torch.
"""

import re
from collections.abc import Callable

from dlhub._arrays.capabilities import ArrayFunction, NativeRoute, Reruns
from dlhub._arrays.framework import Framework
from dlhub._base.aliases import Array, Nested, Result
from dlhub._kernels.arguments import Invocation
from dlhub._kernels.kernel import Kernel
from dlhub._transforms.flat_function import FlatFunction
from dlhub.adapters._private_apis import attempt
from dlhub.adapters._torch import _determinism
from dlhub.adapters._torch._adapter import (
    TorchAdapter,
    TorchReader,
    TorchReceiver,
    TorchStreams,
    report,
)
from dlhub.adapters._torch._holders import is_dtensor
from dlhub.adapters._torch._modes import autocast, is_traced
from dlhub.adapters._torch._probe import Probe, find_probe

_WANTS_INT64 = re.compile(r"\b(Long|LongTensor|int64)\b")


class TorchTransforms:
    """torch's `Tracing` and `Differentiation`."""

    is_traced, autocast = staticmethod(is_traced), staticmethod(autocast)

    def is_staging(self) -> bool:
        return False  # while torch records, every tensor is traced

    def vmap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        from dlhub.adapters._torch import _batching

        return _batching.mapped(function)

    def zeros_like(self, array: Array) -> Array:
        return array.new_zeros(array.shape)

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

    def precompiled(self, name: str, function: Callable[..., Result]) -> None:
        return None


class TorchSharding:
    """torch's `Sharding`."""

    def is_sharded(self, array: Array) -> bool:
        return is_dtensor(array)

    def plan_call(self, kernel: Kernel, invocation: Invocation) -> object:
        from dlhub.adapters._torch._dtensors import ShardedCall

        return ShardedCall(kernel, invocation)

    def beside(self, results: Nested, array: Array) -> Nested:
        return results  # a bridge refuses a DTensor


def _reruns(name: str) -> Reruns:
    from dlhub.adapters._torch._reruns import TorchReruns

    return TorchReruns(name)


def _are_equal(first: Array, second: Array) -> bool:
    return bool((first == second).all())


def _advice(error: BaseException) -> str:
    if not isinstance(error, RuntimeError | IndexError) or not _WANTS_INT64.search(str(error)):
        return ""
    return (
        "torch wants int64 for labels and indices, and a bridge passes integers as they come: "
        "JAX's are int32 while x64 is off. Call .long() on them inside the function"
    )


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
        sharding=TorchSharding(),
        reruns=_reruns,
        are_equal=_are_equal,
        advice=_advice,
        report=report,
    )


_determinism.connect()
FRAMEWORK = torch_framework(*attempt(find_probe))
