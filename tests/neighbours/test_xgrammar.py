"""xgrammar, whose library registers global functions and classes."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tvm_ffi
import xgrammar

import dlhub

EXAMPLE = Path(__file__).parents[2] / "examples" / "constrained_decoding.py"


def test_the_example(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "NumPy: yes . <end>\nJAX: yes . <end>\n"


def test_its_library_is_refused_with_a_remedy_that_works():
    (library,) = Path(xgrammar.__file__).parent.glob("*.so")
    with pytest.raises(dlhub.Error, match="registers them under global names"):
        dlhub.load(library)
    names = tvm_ffi.registry.list_global_func_names()
    (name,) = (each for each in names if each.endswith("apply_token_bitmask_inplace_cpu"))
    logits, allowed = np.ones((1, 3), np.float32), np.int32([[0b101]])
    # It takes addresses, shapes and strides in place of tensors.
    views = [dlhub.view(logits), dlhub.view(allowed)]
    described = [part for view in views for part in (view.data_ptr, view.shape, view.strides)]
    dlhub.kernel(name)(*described, 3, None, "float32")
    assert logits.tolist() == [[1, -np.inf, 1]]


def test_a_bound_method_is_a_source():
    vocabulary = xgrammar.TokenizerInfo(["a", "b", "c"], stop_token_ids=2)
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_grammar('root ::= "b"')
    method = xgrammar.GrammarMatcher(grammar)._handle.fill_next_token_bitmask
    fill = dlhub.kernel(method, "inout mask: i32[n, 1], row: i32, debug: bool = False")
    mask = np.full((2, 2), -1, np.int32)
    fill(mask[:, :1], 1)
    assert (mask & 0b111).tolist() == [[0b111, 0b111], [0b010, 0b111]]
    with pytest.raises(dlhub.ExchangeError, match="must be writable"):
        fill(jnp.zeros((1, 1), jnp.int32), 0)
