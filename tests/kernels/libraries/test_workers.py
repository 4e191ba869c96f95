"""A worker gets a generic kernel with each task, and compiles it once."""

import importlib
import pickle

import numpy as np
import torch

import dlhub

X = np.float32([1, 2, 3])


def sent(kernel):
    return pickle.loads(pickle.dumps(kernel))


def test_equal_pickles_share_their_variants_until_the_function_changes():
    factor = 2
    kernel = dlhub.kernel(lambda x: x * factor)
    assert sent(kernel).specialize(X) is sent(kernel).specialize(X)
    factor = 3
    assert sent(kernel)(X)[0] == 3


def test_a_rule_that_one_task_adds_is_not_in_the_next_ones_kernel():
    kernel = dlhub.kernel(lambda x: x * 2)
    (first := sent(kernel)).defvjp(lambda inputs, outputs, grads: grads)
    assert sent(kernel) is not first


def test_a_kernel_with_a_rule_is_shared_until_the_rule_changes():
    factor = 5
    kernel, other = dlhub.kernel(lambda x: x * 2), dlhub.kernel(lambda x: x * 2)
    kernel.defvjp(lambda inputs, outputs, grads: other(kernel(grads[0])) * factor)
    other.defvjp(lambda inputs, outputs, grads: kernel(grads[0]))

    def gradient():
        x = torch.ones(1, requires_grad=True)
        return torch.autograd.grad(sent(kernel)(x), x)[0].item()

    assert sent(kernel).specialize(X) is sent(kernel).specialize(X)
    sent(kernel).defvjp(lambda inputs, outputs, grads: grads)
    assert gradient() == 20
    factor = 6
    assert gradient() == 24


def test_a_reloaded_helper_takes_effect(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "uploaded.py").write_text("def helper(x): return x + 1")
    helper = (module := importlib.import_module("uploaded")).helper
    content = pickle.dumps(dlhub.kernel(lambda x: helper(x)))
    assert pickle.loads(content)(X)[0] == 2
    source.write_text("def helper(x): return x + 10")
    importlib.reload(module)
    assert pickle.loads(content)(X)[0] == 11
