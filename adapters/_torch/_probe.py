"""Where the running torch keeps what route.cpp must know of a tensor on every call.

Asking through Python costs more than a whole small call. Nothing here is assumed: each field is
searched for by its value in sample tensors, and each field and function must then do what torch's
Python interface says. If one doesn't, tensors take the public route.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

_WORD = 8
# A search ends at its field, well before these in every torch so far.
_MAX_IMPL_BYTES, _MAX_STORAGE_BYTES = 256, 96

_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_spies: list[object] = []  # kept, since a torch that has changed might call one late

_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_TRACING_KEYS = ("Tracer", "Python", "FuncTorchDynamicLayerFrontMode")
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_IS_GRAD_ENABLED = "_ZN3c108GradMode10is_enabledEv"
_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
_IS_KEY_INCLUDED = "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"


class Probe(NamedTuple):
    """The offsets, dispatch keys and function addresses that route.cpp reads a tensor by."""

    impl: int  # in the Python object
    keys: int  # in the TensorImpl
    storage: int
    data: int  # in the StorageImpl
    nbytes: int
    resizable: int
    context: int
    deleter: int
    counter: int  # in the TensorImpl: the version counter
    references: int  # in both of those
    plain_keys: int
    versioned_keys: int
    tracing_keys: tuple[int, ...]
    requires_grad: int
    is_grad_enabled: int
    bump_version: int
    is_key_included: int


def find_probe() -> Probe:
    """Raises if anything is missing, or doesn't behave as route.cpp expects."""
    # torch's modes are per thread, and the first tensor may be seen under any of them.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: tried(_search())).result()


def _search() -> Probe:
    samples = [_sample(1234), _sample(4321)._neg_view()]

    def offset(name: str, base: Callable[[Tensor], int], size: int) -> int:
        for at in range(0, size, _WORD):
            if all(_word(base(each) + at) == _FIELDS[name](each) for each in samples):
                return at
        raise LookupError(f"a tensor's {name} can't be found")

    # Its handle also finds the symbols of the libraries that it links to.
    library = ctypes.CDLL(torch._C.__file__)

    versioned_keys = _key_bits("ADInplaceOrView")
    data = offset("data", _storage, _MAX_STORAGE_BYTES)
    # These follow it in either order. torch's own allocator has the address as its context.
    context, deleter = data + _WORD, data + 2 * _WORD
    if _word(_storage(samples[0]) + context) != samples[0].data_ptr():
        context, deleter = deleter, context
    return Probe(
        impl=offset("impl", id, torch._C.TensorBase.__basicsize__),
        keys=offset("keys", _impl, _MAX_IMPL_BYTES),
        storage=offset("storage", _impl, _MAX_IMPL_BYTES),
        data=data,
        nbytes=offset("nbytes", _storage, _MAX_STORAGE_BYTES),
        resizable=_resizable_offset(),
        context=context,
        deleter=deleter,
        counter=_counter_offset(),
        references=_WORD,  # after the virtual table
        plain_keys=_key_bits(*_PLAIN_KEYS) | versioned_keys,
        versioned_keys=versioned_keys,
        tracing_keys=tuple(int(_key(name)) for name in _TRACING_KEYS),  # type: ignore[call-overload]
        requires_grad=_address_of(library[_REQUIRES_GRAD]),
        is_grad_enabled=_address_of(library[_IS_GRAD_ENABLED]),
        bump_version=_address_of(library[_BUMP_VERSION]),
        is_key_included=_address_of(library[_IS_KEY_INCLUDED]),
    )


def _counter_offset() -> int:
    """The word that a tensor shares with its `detach()`, and not with its `data`."""
    tensor = _sample(8)
    aliases = tensor, tensor.detach(), tensor.data
    for at in range(0, _MAX_IMPL_BYTES, _WORD):
        own, shared, other = (_word(_impl(each) + at) for each in aliases)
        if own == shared != other:
            return at
    raise LookupError("a tensor's counter can't be found")


def _resizable_offset() -> int:
    """The byte that `numpy()` clears."""
    for at in range(_MAX_STORAGE_BYTES):
        if _is_cleared_by_numpy(at):
            return at
    raise LookupError("a tensor's resizable can't be found")


def _is_cleared_by_numpy(at: int) -> bool:
    tensor = _sample(8)
    byte = _byte(_storage(tensor) + at)
    before = byte.value
    tensor.numpy()
    return (before, byte.value) == (1, 0)


def tried(probe: Probe) -> Probe:
    """`probe`, once each part has done on new tensors what route.cpp will use it for."""
    _try_fields(probe)
    _try_keys(probe)
    _try_functions(probe)
    _try_references(probe)
    _try_pinning(probe)
    _try_releasing(probe)
    return probe


def _try_fields(probe: Probe) -> None:
    rebound, grown = _sample(3), _sample(5)
    rebound.set_(_sample(77).untyped_storage())
    grown.resize_(5000)
    with torch.inference_mode():
        inferred = _sample(9)
    bases = {"impl": id, "keys": _impl, "storage": _impl, "data": _storage, "nbytes": _storage}
    for tensor in (rebound, grown, inferred, _sample(0)):
        for name, base in bases.items():
            _expect(name, _word(base(tensor) + getattr(probe, name)) == _FIELDS[name](tensor))


def _try_keys(probe: Probe) -> None:
    plain, complex_ = _sample(2), torch.empty(2, dtype=torch.complex64, device="cpu")
    with torch.inference_mode():
        inferred = _sample(2)
    _expect("plain_keys", not any(_keys(each) & ~probe.plain_keys for each in (plain, inferred)))
    lazy = plain._neg_view(), complex_.conj(), torch._efficientzerotensor(2, device="cpu")
    _expect("plain_keys", all(_keys(each) & ~probe.plain_keys for each in lazy))
    counted = [bool(_keys(each) & probe.versioned_keys) for each in (plain, inferred)]
    _expect("versioned_keys", counted == [True, False])


def _try_functions(probe: Probe) -> None:
    requires_grad = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(probe.requires_grad)
    leaf = _sample(2).requires_grad_()
    for tensor in (_sample(2), leaf, leaf[1:], leaf.detach()):
        _expect("requires_grad", requires_grad(_impl(tensor)) == tensor.requires_grad)

    is_grad_enabled = ctypes.CFUNCTYPE(ctypes.c_bool)(probe.is_grad_enabled)
    for mode in (False, True):
        with torch.set_grad_enabled(mode):
            _expect("is_grad_enabled", is_grad_enabled() == mode)

    base = _sample(2)
    view, before = base[1:], base._version
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(probe.bump_version)(id(view) + probe.impl)
    _expect("bump_version", base._version == before + 1)

    is_included = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint16)(probe.is_key_included)
    for name in _TRACING_KEYS:
        with torch._C._IncludeDispatchKeyGuard(_key(name)):
            found = [is_included(key) for key in probe.tracing_keys]
        _expect("is_key_included", found == [each == name for each in _TRACING_KEYS])


def _try_references(probe: Probe) -> None:
    """Autograd's hold on a tensor must show in its own count, or in its version counter's."""

    def counts(tensor: Tensor) -> list[int]:
        holders = _impl(tensor), _word(_impl(tensor) + probe.counter)
        return [ctypes.c_uint32.from_address(each + probe.references).value for each in holders]

    tensor, leaf = _sample(2), _sample(2).requires_grad_()
    _expect("counter", _counter_offset() == probe.counter)
    _expect("references", counts(tensor) == [1, 1])
    saves_input, saves_itself = leaf * tensor, leaf.exp()
    _expect("references", (counts(tensor), counts(saves_itself)) == ([2, 1], [1, 2]))
    del saves_input


def _try_pinning(probe: Probe) -> None:
    """This field is written, so it must be seen to be that flag before it is tried."""
    _expect("resizable", _is_cleared_by_numpy(probe.resizable))
    tensor = _sample(8)
    flag = _byte(_storage(tensor) + probe.resizable)
    flag.value = 0
    is_pinned = not tensor.untyped_storage().resizable()
    flag.value = 1
    _expect("resizable", is_pinned and tensor.untyped_storage().resizable())


def _try_releasing(probe: Probe) -> None:
    """allocations.h writes these two. Once they look right, torch must call one with the other."""
    tensor, other = _sample(8), _sample(16)
    for each in (tensor, other):
        _expect("context", _word(_storage(each) + probe.context) == each.data_ptr())
    free = _word(_storage(tensor) + probe.deleter)
    is_beside = {probe.context, probe.deleter} == {probe.data + _WORD, probe.data + 2 * _WORD}
    _expect("deleter", is_beside and 0 != free == _word(_storage(other) + probe.deleter))

    address, mark, seen = other.data_ptr(), id(probe), list[int]()
    _spies.append(spy := _Deleter(seen.append))
    storage = _storage(other)
    ctypes.c_void_p.from_address(storage + probe.deleter).value = _address_of(spy)
    ctypes.c_void_p.from_address(storage + probe.context).value = mark
    del other, each
    _expect("deleter", seen == [mark])
    _Deleter(free)(address)


def _address_of(function: "ctypes._CData") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _expect(name: str, holds: bool) -> None:
    if not holds:
        raise LookupError(f"a tensor's {name} doesn't behave as it did")


def _sample(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu")


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _byte(address: int) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(address)


def _impl(tensor: Tensor) -> int:
    return int(tensor._cdata)


def _keys(tensor: Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


# Each field's value, as torch's Python interface gives it.
_FIELDS: dict[str, Callable[[Tensor], int]] = {
    "impl": _impl,
    "keys": _keys,
    "storage": _storage,
    "data": lambda tensor: tensor.untyped_storage().data_ptr(),
    "nbytes": lambda tensor: tensor.untyped_storage().nbytes(),
}


def _key(name: str) -> torch._C.DispatchKey:
    return torch._C._dispatch_key_parse(name)


def _key_bits(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch._C.DispatchKeySet(_key(name)).raw_repr()
    return bits
