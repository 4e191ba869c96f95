"""What the frameworks' adapters tell CUDA kernels about determinism."""

import ctypes

import pytest
import torch

from dlhub._cuda import determinism
from dlhub.adapters._jax import _determinism as of_jax
from dlhub.adapters._torch import _determinism as of_torch


@pytest.fixture
def setting(monkeypatch):
    monkeypatch.setattr(determinism, "_setting", fresh := determinism._Setting())
    return fresh


@pytest.mark.parametrize("is_private", [True, False])
def test_torchs_setting_is_followed(setting, monkeypatch, is_private):
    monkeypatch.setenv("DLHUB_NO_PRIVATE_APIS", str(int(not is_private)))
    of_torch.connect()
    getter = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(setting.getter)
    torch.use_deterministic_algorithms(True)
    try:
        assert getter(setting.owner)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not getter(setting.owner)
    assert bool(setting.owner) == is_private


@pytest.mark.parametrize(
    ("flags", "is_required"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_exclude_nondeterministic_ops --xla_dump_to=x", True),
        ("--xla_gpu_deterministic_ops=false", False),
        ("", False),
    ],
)
def test_xlas_flags_are_followed(setting, monkeypatch, flags, is_required):
    monkeypatch.setenv("XLA_FLAGS", flags)
    of_jax.connect()
    assert setting.always == is_required
