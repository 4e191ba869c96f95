"""Where the running torch keeps what route.cpp must know of a tensor on every call.

Asking through Python costs more than a whole small call. Nothing here is assumed: each field is
searched for by its value in sample tensors. If one is missing, tensors take the public route.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_WORD = 8
_IMPL_BYTES, _STORAGE_BYTES = 176, 64  # each object is at least this large

_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_TRACING_KEYS = ("Tracer", "Python", "FuncTorchDynamicLayerFrontMode")
_FUNCTIONS = (
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
    "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
)


class Probe(NamedTuple):
    """The offsets, dispatch keys and function addresses that route.cpp reads a tensor by."""

    impl: int  # in the Python object
    keys: int  # in the TensorImpl
    storage: int
    data: int  # in the StorageImpl
    nbytes: int
    resizable: int
    plain_keys: int
    versioned_keys: int
    functions: tuple[int, ...]
    tracing_keys: tuple[int, ...]


def find_probe() -> Probe | None:
    try:
        # torch's modes are per thread, and the first tensor may be seen under any of them.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_search).result()
    except (AttributeError, LookupError, OSError, RuntimeError):
        return None


def _search() -> Probe:
    samples = [torch.empty(1234, device="cpu"), torch.empty(4321, device="cpu")._neg_view()]

    def offset(base: Callable[[Tensor], int], size: int, value: Callable[[Tensor], int]) -> int:
        for at in range(0, size, _WORD):
            if all(ctypes.c_uint64.from_address(base(t) + at).value == value(t) for t in samples):
                return at
        raise LookupError

    def storage(tensor: Tensor) -> int:
        return int(tensor.untyped_storage()._cdata)

    def impl(tensor: Tensor) -> int:
        return int(tensor._cdata)

    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    versioned_keys = _key_bits("ADInplaceOrView")
    return Probe(
        offset(id, torch._C.TensorBase.__basicsize__, impl),
        offset(impl, _IMPL_BYTES, lambda t: torch._C._dispatch_keys(t).raw_repr()),
        offset(impl, _IMPL_BYTES, storage),
        offset(storage, _STORAGE_BYTES, lambda t: t.untyped_storage().data_ptr()),
        offset(storage, _STORAGE_BYTES, lambda t: t.untyped_storage().nbytes()),
        _resizable_offset(samples[0], storage(samples[0])),
        _key_bits(*_PLAIN_KEYS) | versioned_keys,
        versioned_keys,
        tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS),
        tuple(int(torch._C._dispatch_key_parse(name)) for name in _TRACING_KEYS),  # type: ignore[call-overload]
    )


def _resizable_offset(tensor: Tensor, storage: int) -> int:
    """The one byte that `numpy()` clears."""
    before = ctypes.string_at(storage, _STORAGE_BYTES)
    tensor.numpy()
    after = ctypes.string_at(storage, _STORAGE_BYTES)
    changed = [at for at in range(_STORAGE_BYTES) if before[at] != after[at]]
    if [(before[at], after[at]) for at in changed] != [(1, 0)]:
        raise LookupError
    return changed[0]


def _key_bits(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr()
    return bits
