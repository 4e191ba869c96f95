"""Random kernels on sharded arrays, against torch on whole ones. `make test-shards` tries more."""

import os

import jax
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P
from torch.testing import assert_close

from oracle import dataflow

COUNT = int(os.environ.get("DLHUB_TEST_SHARDED", "6"))
# Of x[n, m], y[m] and ids[n].
SPECS = [(P("a"), P(), P("a")), (P(None, "a"), P("a"), P()), (P("a", "b"), P("b"), P("a"))]


def in_jax(tensor, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    return jax.device_put(jax.dlpack.from_dlpack(tensor.clone()), jax.NamedSharding(mesh, spec))


def in_torch(array):
    is_bfloat16 = array.dtype.name == "bfloat16"
    tensor = torch.tensor(np.asarray(array, np.float32 if is_bfloat16 else None))
    return tensor.bfloat16() if is_bfloat16 else tensor


@pytest.mark.parametrize("seed", range(COUNT))
def test_values_and_gradients_do_not_depend_on_the_sharding(seed):
    is_smooth = bool(seed % 2)
    print(program := dataflow.Program(seed, is_smooth=is_smooth, sizes=(2, 4, 6)))
    kernel, (x, y, ids) = program.kernel(), program.arguments()
    expected = program.expected(x, y, ids)
    with jax.enable_x64():
        for specs in SPECS:
            *floats, indices = map(in_jax, (x, y, ids), specs)
            assert_close(jax.tree.map(in_torch, kernel(*floats, indices)), expected, equal_nan=True)
            if is_smooth:
                result, pull = jax.vjp(lambda *a, ids=indices: kernel(*a, ids), *floats)
                pulled = torch.func.vjp(lambda x, y: program.expected(x, y, ids), x, y)[1]
                assert_close(tuple(map(in_torch, pull(result))), pulled(expected))
