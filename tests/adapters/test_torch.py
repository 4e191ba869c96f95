"""Each test runs by the probed route and by the public one."""

import contextlib
import ctypes
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import dlhub
from dlhub._arrays import registry
from dlhub.adapters._torch import torch_framework
from dlhub.adapters._torch._probe import Probe, find_probe, tried
from support import kernels
from support.arrays import FRAMEWORKS, LAYOUTS, assert_same, can_make, make


@pytest.fixture(autouse=True, params=["probed", "public"])
def route(request):
    usual = registry.framework_named("torch")
    install(torch_framework(None) if request.param == "public" else usual)
    yield
    install(usual)


def install(framework):
    registry._install("torch", framework)
    registry._forget_types()


@pytest.fixture(scope="module")
def add():
    return dlhub.kernel(kernels.add())


def test_this_torch_can_be_probed_under_any_mode():
    with torch.inference_mode(), FakeTensorMode():
        assert find_probe() is not None


def moved(by):
    return lambda probe, name: getattr(probe, name) + by


def swapped(other):
    return lambda probe, name: getattr(probe, other)


# What another release of torch could make of each part.
CHANGES = {
    **dict.fromkeys(["impl", "keys", "storage", "data", "nbytes"], moved(-8)),
    "resizable": moved(-1),
    "counter": swapped("storage"),
    "references": moved(-8),
    "context": swapped("deleter"),
    "deleter": swapped("nbytes"),
    "plain_keys": lambda probe, name: 2**64 - 1,
    "versioned_keys": swapped("plain_keys"),
    "tracing_keys": lambda probe, name: probe.tracing_keys[::-1],
    "requires_grad": swapped("is_grad_enabled"),
    "is_grad_enabled": lambda probe, name: ctypes.cast(ALWAYS, ctypes.c_void_p).value,
    "bump_version": swapped("is_grad_enabled"),
    "is_key_included": swapped("is_grad_enabled"),
}
ALWAYS = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)


@pytest.mark.parametrize("name", Probe._fields)
def test_a_part_of_the_probe_that_misbehaves_is_not_trusted(name):
    probe = find_probe()
    with pytest.raises(LookupError, match="doesn't behave"):
        tried(probe._replace(**{name: CHANGES[name](probe, name)}))


@pytest.mark.parametrize(
    "alias", [lambda t: t, lambda t: t[2:], lambda t: t.detach().view(torch.uint4)]
)
def test_read_only_memory_stays_read_only(alias):
    writable = np.zeros(8, np.uint8)
    frozen = writable.view()
    frozen.flags.writeable = False
    lent = dlhub.convert(frozen, "torch", readonly=True)
    beside = dlhub.convert(writable, "torch")
    assert not dlhub.view(alias(beside)).readonly
    del beside
    gc.collect()
    assert dlhub.view(alias(lent)).readonly


def test_a_kernel_never_writes_read_only_memory(add):
    lent = dlhub.convert(np.frombuffer(bytes(16), np.float32), "torch", readonly=True)
    with pytest.raises(dlhub.ExchangeError, match=r"z must be writable.*read-only"):
        add(torch.ones(4), torch.ones(4), lent)
    assert not dlhub.convert(lent, "numpy").flags.writeable


def test_round_trips_build_no_chain():
    first = np.arange(4.0)
    tensor = dlhub.convert(first, "torch")
    between = dlhub.convert(tensor, "numpy")
    watched = weakref.ref(between)
    last = dlhub.convert(dlhub.convert(dlhub.convert(between, "torch"), "numpy"), "torch")
    storage = weakref.ref(tensor.untyped_storage())
    del tensor, between
    assert (storage(), last.data_ptr()) == (None, first.ctypes.data)
    del last
    assert watched() is None


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if can_make("torch", name, "int8")])
def test_layouts(layout):
    x, expected = make("torch", layout, "bfloat16")
    assert_same(dlhub.convert(x, "numpy", copy=False), expected)


@pytest.mark.parametrize("target", FRAMEWORKS)
def test_lazy_conjugation_and_negation(target):
    conjugate = torch.tensor([1 + 2j]).conj()
    assert_same(dlhub.convert(conjugate, target), np.complex64([1 - 2j]))
    assert_same(dlhub.convert(conjugate.imag, target), np.float32([-2]))
    assert_same(dlhub.convert(conjugate._neg_view(), target), np.complex64([-1 + 2j]))


def test_kernels_read_and_write_lazily_negated_tensors(add):
    z = torch.tensor([1 + 2j, 3 + 4j])
    negated = z.conj().imag
    assert add(negated, torch.ones(2)).tolist() == [-1, -3]
    add(negated, z.real, out=negated)
    assert z.tolist() == [1 + 1j, 3 + 1j]


def test_a_zero_tensor_gives_its_values(add):
    zeros = torch._efficientzerotensor(5)[1:]
    assert dlhub.convert(zeros, "numpy").tolist() == [0] * 4
    assert add(zeros, torch.ones(4)).tolist() == [1] * 4
    with pytest.raises(dlhub.ExchangeError, match="z must be writable"):
        add(torch.ones(4), torch.ones(4), zeros)


def freed(keep=0):
    x = torch.ones(64)[1:]
    x.untyped_storage().resize_(keep)
    return x


def fake():
    with FakeTensorMode():
        return torch.ones(5)[1:]


UNREADABLE = {
    "freed or shrunk": freed,
    "of 16: it was freed or shrunk": lambda: freed(16),
    "FakeTensor": fake,
    "TwoTensor": lambda: TwoTensor(torch.ones(5), torch.ones(5))[1:],
    "transform is tracing": lambda: torch._to_functional_tensor(torch.ones(5)),
    "meta": lambda: torch.ones(3, device="meta"),
    "sparse_coo": lambda: torch.ones(3).to_sparse(),
    "sparse_csr": lambda: torch.ones(3, 3).to_sparse_csr(),
    "mkldnn": lambda: torch.ones(3).to_mkldnn(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "bits8": lambda: torch.ones(3, dtype=torch.uint8).view(torch.bits8),
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_tensors_without_plain_values_are_refused_by_name(message):
    with warnings.catch_warnings(action="ignore"):
        x = UNREADABLE[message]()
    with pytest.raises(dlhub.ExchangeError, match=message):
        dlhub.convert(x, "numpy")


@pytest.mark.parametrize("message", ["freed or shrunk", "meta", "sparse_coo"])
def test_kernels_refuse_them_too(add, message):
    add(torch.ones(3), torch.ones(3))
    x = UNREADABLE[message]()
    with pytest.raises(dlhub.ExchangeError, match=f"add: x .*{message}"):
        add(x, x)


def test_parameters_and_subclasses_convert_as_their_values(add):
    class Tagged(torch.Tensor):
        pass

    for x in (torch.nn.Parameter(torch.ones(3)), torch.ones(3).as_subclass(Tagged)):
        assert dlhub.convert(x, "numpy").ctypes.data == x.data_ptr()
        with torch.no_grad():
            assert add(x, x).tolist() == [2, 2, 2]


@pytest.mark.parametrize("inside", [False, True])
def test_inference_tensors(add, inside):
    with torch.inference_mode():
        x, z = torch.ones(3), torch.zeros(3)
    with torch.inference_mode() if inside else contextlib.nullcontext():
        for _ in range(2):
            add(x, z, z)
        assert dlhub.convert(z, "numpy").tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x, "data", torch.zeros(1)),
        lambda x: x.set_(),
        lambda x: x.t_(),
        lambda x: x.unsqueeze_(0),
    ],
)
@pytest.mark.parametrize("target", ["numpy", "jax", "tvm"])
def test_an_export_is_unchanged_when_its_source_is_rebound(change, target):
    expected = np.arange(1 << 18, dtype=np.float32).reshape(256, -1)
    x = torch.tensor(expected)
    result = dlhub.convert(x, target, copy=False)
    change(x)
    gc.collect()
    assert torch.zeros(1 << 18).sum() == 0
    assert_same(result, expected)


def test_shared_storage_cannot_be_resized_but_a_kernel_argument_can(add):
    shared, passed = torch.ones(4), torch.ones(4)
    result = dlhub.convert(shared, "numpy")
    add(passed, passed)
    assert passed.resize_(1000).shape == (1000,)
    with pytest.raises(RuntimeError, match="not resizable"):
        shared.untyped_storage().resize_(0)
    assert result.tolist() == [1] * 4


def test_a_lazy_clone_is_not_written_through(add):
    original = torch.ones(4)
    clone = original._lazy_clone()
    add(torch.ones(4), torch.ones(4), clone)
    assert (original.tolist(), clone.tolist()) == ([1] * 4, [2] * 4)


@pytest.mark.parametrize("passed", [lambda t: t, lambda t: t[::2], dlhub.view])
def test_a_write_makes_backward_raise(add, passed):
    for _ in range(2):
        weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
        loss = (weight * saved).sum()
        output = passed(saved)
        add(torch.ones(output.shape), torch.ones(output.shape), output)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_reading_does_not_count_as_a_write(add):
    x = torch.ones(4)
    add(x, x), add(x, x)
    assert x._version == 0


@pytest.mark.parametrize("route", ["probed"], indirect=True)
def test_a_result_outlives_a_move_into_shared_memory(route):
    tensor = torch.arange(1 << 18, dtype=torch.float32)
    results = [dlhub.convert(tensor, target) for target in ("numpy", "jax", "tvm")]
    tensor.share_memory_()
    litter = [torch.zeros(1 << 18) for _ in range(4)]
    for result in results:
        assert_same(result, np.arange(len(litter[0]), dtype="f"))


class Both(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        tensor = torch.full((1 << 16,), float(i + 1))
        return tensor, dlhub.convert(tensor, "numpy")


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_loaders_worker_may_return_a_tensor_and_its_conversion():
    loader = torch.utils.data.DataLoader(
        Both(), None, num_workers=1, collate_fn=tuple, timeout=60, multiprocessing_context="fork"
    )
    assert [np.array_equal(tensor.numpy(), array) for tensor, array in loader] == [True] * 4


def test_a_lazy_tensor_that_is_too_large_to_resolve_is_refused():
    huge = torch.ones(1, dtype=torch.complex64).expand(2**23, 2**23).conj()
    with pytest.raises(dlhub.ExchangeError, match=f"x needs {2**49} bytes"):
        dlhub.convert(huge, "numpy")
