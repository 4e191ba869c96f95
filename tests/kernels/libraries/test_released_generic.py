"""Generic kernels that commit 266e208 pickled by value. Never rebuild one.

Such a pickle holds CPython 3.11's bytecode, which no other Python can run. There, the functions
below lend their code, and all else still comes from the pickle.
"""

import pickle
import sys
import types
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from tvm import te, topi

import dlhub

RELEASED = Path(__file__).with_name("released")
VALUES = [[-1.5, 0.25, 2.5], [3.0, -0.5, 1.75]]


def cube(x, scale=2.0):
    return te.compute(x.shape, lambda *i: x(*i) * x(*i) * x(*i) * scale)


def wave(x, rate=0.5):
    return topi.sin(x * rate)


def code_by_name():
    def floor(x):
        return topi.floor(x)

    def rule(inputs, outputs, grads):
        return grads[0] * floor(inputs[0])

    return {function.__name__: function.__code__ for function in (cube, wave, floor, rule)}


def unpickled(name):
    def lent_code(*fields):
        return code_by_name().get(fields[11])  # its name; a lambda comes with its parent

    def builtin_type(name):
        return lent_code if name == "CodeType" else getattr(types, name)

    with pytest.MonkeyPatch.context() as patch:
        if sys.version_info[:2] != (3, 11):
            patch.setattr(cloudpickle.cloudpickle, "_builtin_type", builtin_type)
        return pickle.loads((RELEASED / f"266e208-{name}-cp311.pickle").read_bytes())


def check_trains(kernel, reference, dtype):
    x = torch.tensor(VALUES, dtype=dtype, requires_grad=True)
    result, expected = kernel(x), reference(x)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_one_without_a_signature_takes_any_dtype_and_rank():
    kernel = unpickled("generic")
    assert kernel.signature is None
    assert kernel(np.int32([1, 2]), 3).tolist() == [3, 24]
    check_trains(kernel, lambda x: 2 * x**3, torch.float64)


def test_one_with_a_signature_keeps_it():
    kernel = unpickled("generic-signature")
    assert str(kernel.signature) == "x: T[*s], rate: float32 = 0.5"
    check_trains(kernel, lambda x: (x / 2).sin(), torch.float32)
    with pytest.raises(dlhub.ArgumentError, match="rate"):
        kernel(np.float32(VALUES), "fast")


def test_one_with_a_rule_keeps_it_and_pickles_again():
    kernel = unpickled("generic-rule")
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        x = torch.tensor(VALUES, requires_grad=True)
        result = each(x)
        result.backward(torch.full_like(x, 3))
        assert_close(result, x.floor())
        assert_close(x.grad, 3 * x.floor())
