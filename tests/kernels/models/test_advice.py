"""What is refused for its form comes with a remedy that works."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax, topi

import dlhub

X = np.float32([1, 2])


def two_entries():
    builder = relax.BlockBuilder()
    for name, operator in {"negated": topi.negative, "signs": topi.sign}.items():
        x = relax.Var("x", relax.TensorType([2], "float32"))
        with builder.function(name, [x]):
            builder.emit_func_output(builder.emit_te(operator, x))
    return builder.get()


def test_a_compiled_executable_is_exported_and_loaded(tmp_path):
    executable = tvm.compile(two_entries(), tvm.target.Target("llvm"))
    for make in (dlhub.kernel, dlhub.model):
        with pytest.raises(dlhub.ArgumentError, match=r"IRModule .* export_library.* dlhub.load"):
            make(executable)
    executable.export_library(tmp_path / "model.so")
    assert dlhub.load(tmp_path / "model.so").negated(X).tolist() == [-1, -2]


def test_each_entry_point_becomes_a_model():
    module, models = two_entries(), []
    with pytest.raises(dlhub.ArgumentError, match=re.escape("module['main'] = module['negated']")):
        dlhub.model(module)
    for name in ("negated", "signs"):
        module["main"] = module[name]
        models.append(dlhub.model(module))
    assert [model(X).tolist() for model in models] == [[-1, -2], [1, 1]]
