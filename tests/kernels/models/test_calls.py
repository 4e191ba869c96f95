"""A model's kernels check their arguments unless every call of them is proved to fit."""

import numpy as np
import pytest
from tvm import ir, relax, te

import dlhub
from dlhub._compiler.cpu import pipeline

X = np.float32([1, 2, 3])


def adding(*, lengths):
    """A model that passes two arrays to a kernel which takes two of one length."""
    n = ir.Var("n", "int64")
    a, b = (te.placeholder([n], name=name) for name in "ab")
    kernel = te.create_prim_func([a, b, te.compute([n], lambda i: a[i] + b[i])])
    kernel = kernel.without_attr("global_symbol").with_attr("op_pattern", 8)
    sizes = {name: ir.Var(name, "int64") for name in lengths}
    types = [relax.TensorType([sizes[name]], "float32") for name in lengths]
    inputs, builder = list(map(relax.Var, "xy", types)), relax.BlockBuilder()
    with builder.function("main", inputs):
        call = relax.call_tir(builder.add_func(kernel, "add"), inputs, types[0])
        builder.emit_func_output(builder.emit(call))
    return dlhub.model(builder.get())


@pytest.mark.parametrize(("lengths", "is_checked"), [("mm", False), ("mk", True)])
def test_only_a_doubtful_call_is_checked(lengths, is_checked, monkeypatch):
    built, build = [], pipeline.codegen_build
    monkeypatch.setattr(pipeline, "codegen_build", lambda *x: built.append(build(*x)) or built[-1])
    model = adding(lengths=lengths)
    assert model(X, X).tolist() == [2, 4, 6]
    assert ("b.shape[0]" in built[-1].inspect_source("ll")) == is_checked
    with pytest.raises((dlhub.Error, ValueError)):
        model(X, X[:2])
