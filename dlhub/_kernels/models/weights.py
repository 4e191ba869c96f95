"""A model's weights, which its compiled function takes as a last argument."""

from collections.abc import Sequence
from typing import NamedTuple

from dlhub._arrays.memory import allocate
from dlhub._arrays.needs import Needs
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import PackedFunction
from dlhub._base.devices import CPU, Device
from dlhub._base.dtypes import DType
from dlhub._base.errors import naming_errors
from dlhub._base.extension import _native
from dlhub._cuda import driver
from dlhub._kernels.program import TVM_ALIGNMENT


class Weight(NamedTuple):
    """Where one weight lies in the host's memory."""

    address: int
    nbytes: int


class _Keeper:
    """Keeps memory alive for as long as a packed function. tvm_ffi would convert it otherwise."""

    def __init__(self, owner: object) -> None:
        self.owner = owner


def offsets(sizes: Sequence[int]) -> list[int]:
    """Where weights of these sizes start when they share a block, and then where the block ends."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % TVM_ALIGNMENT)
    return starts


def with_weights(
    name: str, function: PackedFunction, weights: Sequence[Weight], owner: object, device: Device
) -> PackedFunction:
    """`function` without its last parameter. It reads `owner`'s memory, or a copy on the GPU."""
    addresses = [weight.address for weight in weights]
    if device != CPU and weights:
        *starts, size = offsets([weight.nbytes for weight in weights])
        with naming_errors(f"{name}: the copy of its weights"), StreamScope() as scope:
            owner = block = allocate((size,), DType("uint8"), device, Needs(), scope)
            addresses = [block.data_ptr + start for start in starts]
            with driver.current(device):
                for address, (source, nbytes) in zip(addresses, weights, strict=True):
                    driver.copy(address, source, nbytes, scope.stream(device).handle)
            scope.synchronize(device)  # so that they are ready on every stream
    return _native.with_weights(function, addresses, _Keeper(owner))
