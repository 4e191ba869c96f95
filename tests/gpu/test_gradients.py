"""Each kind of derived gradient is the same on a GPU as on the CPU. It needs TVM's compiler."""

import pytest
import torch
from gradients import catalogue

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", catalogue.CASES)
def test_values_and_gradients(name):
    def on_gpu(*inputs):
        results = catalogue.kernel(name)(*(x.cuda() for x in inputs))
        return tuple(y.cpu() for y in catalogue.as_tuple(results))

    inputs = catalogue.leaves(name, torch.float32)
    catalogue.assert_same_derivatives(on_gpu, catalogue.CASES[name].torch, inputs, forward=False)
