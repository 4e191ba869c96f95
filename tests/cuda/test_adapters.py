"""The parts of the torch and JAX adapters' CUDA code that also run on their CPU devices."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dlhub
from dlhub._arrays.registry import framework_named
from dlhub.adapters._jax import _adapter

LAYOUTS = [np.s_[:3, :4], np.s_[::-2, ::2], np.s_[1:4, :3:-1], np.s_[4:1:-1, ::-2]]


@pytest.mark.parametrize("to", LAYOUTS, ids=str)
@pytest.mark.parametrize("of", LAYOUTS, ids=str)
def test_torch_copies_between_any_strides(to, of):
    source, destination = np.arange(48).reshape(6, 8), np.zeros((6, 8), np.int64)
    expected = destination.copy()
    expected[to] = source[of]
    framework_named("torch").adapter.copy(dlhub.view(destination[to]), dlhub.view(source[of]))
    np.testing.assert_array_equal(destination, expected)


@pytest.mark.parametrize(
    ("identity", "lasts"), [(35, True), (1 << 40, False)], ids=["own", "external"]
)
def test_only_torchs_own_streams_are_used_after_a_call(identity, lasts, monkeypatch):
    stream = SimpleNamespace(stream_id=identity, cuda_stream=1 << 40)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream)
    assert framework_named("torch").streams.current(dlhub.Device("cuda")).is_lasting == lasts


@pytest.mark.parametrize("shape", [(), (1,), (4, 3)])
def test_each_jax_output_has_a_buffer_of_its_own(shape, monkeypatch):
    place, made = jax.local_devices(backend="cpu")[-1], []

    monkeypatch.setattr(_adapter, "_gpus", lambda: {0: place})

    def allocate(x):
        made.append(
            framework_named("jax").adapter.empty(
                shape, dlhub.DType("float32"), dlhub.Device("cuda")
            )
        )
        return x

    jax.jit(allocate)(jnp.ones(1)), allocate(None)
    with jax.disable_jit():
        allocate(None)
    assert len({array.unsafe_buffer_pointer() for array in made}) == 3
    assert {(array.shape, array.device) for array in made} == {(shape, place)}


def test_jaxs_quick_export_agrees_with_the_public_one(monkeypatch):
    places, export = jax.local_devices(backend="cpu"), framework_named("jax").route.export_on
    monkeypatch.setattr(_adapter, "_gpus", lambda: dict(enumerate(places)))
    array = jax.device_put(np.ones((4, 3), np.float32), places[1])
    quick, public = dlhub.view(export(array, 1, None)), dlhub.view(array.__dlpack__())
    assert (quick.data_ptr, quick.shape, quick.strides) == (public.data_ptr, (4, 3), public.strides)
    assert export(array, 0, None) is None
    rows = jax.NamedSharding(jax.sharding.Mesh(places, "rows"), jax.P("rows"))
    assert export(jax.device_put(array, rows), 0, None) is None
