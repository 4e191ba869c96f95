"""A worker gets a generic kernel with each task, and compiles it once."""

import importlib
import pickle

import numpy as np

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


def test_a_reloaded_helper_takes_effect(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "uploaded.py").write_text("def helper(x): return x + 1")
    helper = (module := importlib.import_module("uploaded")).helper
    content = pickle.dumps(dlhub.kernel(lambda x: helper(x)))
    assert pickle.loads(content)(X)[0] == 2
    source.write_text("def helper(x): return x + 10")
    importlib.reload(module)
    assert pickle.loads(content)(X)[0] == 11
