"""torch's default random generators: saving, restoring and seeding those of one device."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

GENERATORS = threading.RLock()
"""Held while they are in use: they are global, and XLA calls back on several threads."""

_CUDA_STATE_BYTES = 16  # a seed and an offset


def generator_states(device: torch.device) -> bytes:
    """The states of the device's generator and the CPU's. Their length is the same anywhere."""
    is_cuda = device.type == "cuda"
    of_device = to_bytes(torch.cuda.get_rng_state(device)) if is_cuda else bytes(_CUDA_STATE_BYTES)
    return of_device + to_bytes(torch.get_rng_state())


def set_generator_states(states: bytes, device: torch.device) -> None:
    torch.set_rng_state(from_bytes(states[_CUDA_STATE_BYTES:]))
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].set_state(
            from_bytes(states[:_CUDA_STATE_BYTES])
        )


def seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would seed every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[bytes]:
    """Give the generators' states, and put them back afterwards."""
    with GENERATORS:
        states = generator_states(device)
        try:
            yield states
        finally:
            set_generator_states(states, device)


def to_bytes(tensor: Tensor) -> bytes:
    """Those of a vector of uint8. On the host it runs no operator for a dispatch mode to see."""
    on_host = tensor.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)


def from_bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
