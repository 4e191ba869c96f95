"""Functions under `jit` give NumPy's values on a GPU too."""

import inspect
import os

import numpy as np
import pytest
from stand_in.frameworks import cupys

import dlhub
from jit.against_numpy import assert_like_numpy, in_numpy, picked
from jit.cases import ARRAYS, FAMILIES, through_views

# `make test-values` runs every case. These have what is most a GPU's own: math, loops and writes.
SAMPLE = [FAMILIES["elementwise"][6], FAMILIES["sorting"][1], through_views]
ALL = [case for family in FAMILIES.values() for case in family]


@pytest.mark.parametrize("case", ALL if "DLHUB_TEST_FUNCTIONS" in os.environ else SAMPLE)
def test_an_expression_is_numpys(case):
    arrays = {name: cupys.array(ARRAYS[name]) for name in inspect.signature(case).parameters}
    found = dlhub.jit(lambda **traced: case(*picked(case, traced)))(**arrays)
    assert_like_numpy(dlhub.convert(found, "numpy"), in_numpy(case, ARRAYS))


def test_a_scan_updates_its_argument():
    @dlhub.jit
    def running(x):
        x[:] = dlhub.xp.scan(lambda h, row: (h / 2 + row, h), x[0], x)[1]

    running(x := cupys.array(np.float32([[2, 4], [1, 1], [0, 0]])))
    assert x.get().tolist() == [[2, 4], [3, 6], [2.5, 4]]
