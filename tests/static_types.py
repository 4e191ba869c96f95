"""What users' type checkers are told. `make lint` has mypy check this, and nothing runs it."""

import dataclasses
from typing import Any, assert_type

import jax
import numpy as np
import numpy.typing as npt
import torch
import tvm_ffi
from typing_extensions import CapsuleType

import dlhub


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


def one_array(x: npt.NDArray[np.float32], tensor: torch.Tensor, array: jax.Array) -> None:
    assert_type(dlhub.convert(x, "torch"), torch.Tensor)
    assert_type(dlhub.convert(array, "torch", copy=True, device="cpu"), torch.Tensor)
    assert_type(dlhub.convert(dlhub.view(x), to="torch"), torch.Tensor)
    assert_type(dlhub.convert(dlhub.convert(x, "tvm"), "torch"), torch.Tensor)
    assert_type(dlhub.convert(tensor, "jax", narrow=True), jax.Array)
    assert_type(dlhub.convert(tensor, "numpy"), np.ndarray[Any, np.dtype[Any]])
    assert_type(dlhub.convert(x, "tvm"), tvm_ffi.Tensor)
    assert_type(dlhub.convert(x, "dlpack"), CapsuleType)
    assert_type(dlhub.convert(array, tensor), torch.Tensor)
    assert_type(dlhub.convert(tensor, array), jax.Array)


def an_array_of_any_dtype(x: npt.NDArray[Any]) -> None:
    assert_type(dlhub.convert(x, "torch"), torch.Tensor)


def other_calls(tensor: torch.Tensor, tensors: dict[str, torch.Tensor], name: str) -> None:
    assert_type(dlhub.convert(tensors, "jax"), Any)
    assert_type(dlhub.convert(Batch(tensor), "jax"), Any)
    assert_type(dlhub.convert([tensor], "jax"), Any)
    assert_type(dlhub.convert(tensor, name), Any)
    assert_type(dlhub.convert(tensors, "torch", out=tensors), dict[str, torch.Tensor])
    dlhub.convert(tensor, "jax", cpoy=True)  # type: ignore[call-overload]


def modules(module: torch.nn.Module, params: dict[str, jax.Array]) -> None:
    assert_type(dlhub.torch_module(print, params), torch.nn.Module)
    assert_type(dlhub.jax_function(module)[1], dict[str, jax.Array])
