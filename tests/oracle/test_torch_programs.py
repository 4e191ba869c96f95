"""Random torch programs through `dlhub.model`, against eager torch.

DLHUB_TEST_PROGRAMS says how many.
"""

import contextlib
import os

import pytest
import torch
from torch.testing import assert_close

import dlhub
from oracle.torch_programs import programs
from support.comparison import exported

COUNT = int(os.environ.get("DLHUB_TEST_PROGRAMS", "20"))


def export(program):
    function, axes = program.function, dict.fromkeys(program.dynamic_axes, torch.export.Dim.AUTO)
    return exported(lambda _, x, y: function(x, y), *program.inputs[0], sizes=[axes, axes])


def first_that_torch_exports(seed):
    for program, _ in zip(programs(seed), range(10), strict=False):
        with contextlib.suppress(Exception):
            return program, export(program)
    raise AssertionError("torch exports none of this seed's programs")


def check(program, model):
    """Only sizes other than the example's may be refused."""
    for inputs in program.inputs:
        try:
            results = model(*inputs)
        except dlhub.ArgumentError:
            if inputs[0].shape == program.inputs[0][0].shape:
                raise
        else:
            assert_close(results, program.function(*inputs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_model_gives_what_eager_torch_gives(seed):
    program, exported_program = first_that_torch_exports(seed)
    print(program)
    check(program, dlhub.model(exported_program))
