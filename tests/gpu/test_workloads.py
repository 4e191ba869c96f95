"""The GPU benchmark's kernels, gradients and models give torch's values, at small sizes."""

import pytest

from benchmarks.gpu_torch import LABELS, check, contest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("label", LABELS)
def test_a_case_gives_the_values_of_torch_on_the_cpu(label):
    entry = contest(label, is_small=True)
    (ours,), (theirs,) = entry.steps([entry.ours], "cuda"), entry.steps([entry.theirs], "cpu")
    check([each.cpu() for each in ours()], theirs())
