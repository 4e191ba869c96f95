"""Random kernels against NumPy and torch. DLHUB_TEST_KERNELS says how many of each kind."""

import os

import pytest
import torch
from torch.testing import assert_close

from oracle import dataflow, elementwise
from support.guarded import guarded

COUNT = int(os.environ.get("DLHUB_TEST_KERNELS", "12"))


# These two nest branches in the conditions of branches.
@pytest.mark.parametrize("seed", sorted({*range(3 * COUNT), 1413, 1677}))
def test_an_expression_gives_numpys_bits(seed):
    print(program := elementwise.Program(seed))
    program.check(program.kernel()(*program.arrays))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_program_gives_torchs_values_alone_and_under_vmap(seed):
    print(program := dataflow.Program(seed, is_smooth=False))
    kernel = program.kernel()
    # Past 2**24, the order of a float32 sum begins to show.
    tolerance = {} if program.dtype in dataflow.FLOATS else {"rtol": 0, "atol": 0}
    for attempt in range(4):
        arguments = program.arguments(attempt)
        assert_close(kernel(*arguments), program.expected(*arguments), equal_nan=True, **tolerance)
    if seed % 2:
        x, y, ids = arguments
        batch = torch.stack([x, x.flip(0), x.flip(1)])
        results = [program.expected(each, y, ids) for each in batch]
        is_pair = isinstance(results[0], tuple)
        expected = (
            tuple(map(torch.stack, zip(*results, strict=True))) if is_pair else torch.stack(results)
        )
        mapped = torch.vmap(kernel, (0, None, None))(batch, y, ids)
        assert_close(mapped, expected, equal_nan=True, **tolerance)


def reverse_mode(function, x, y, ids, order):
    """Gradients of a weighted sum, and then of a weighted sum of those."""
    inputs = [each.clone().requires_grad_() for each in (x, y)]
    values = [function(*inputs, ids)]
    for _ in range(order):
        weighted = (each.flatten() @ torch.arange(each.numel()).double().cos() for each in values)
        total = sum(weighted) + 0 * sum(each.sum() for each in inputs)
        values = torch.autograd.grad(total, inputs, create_graph=True)
    return values


def forward_mode(function, x, y, ids):
    return torch.func.jvp(lambda x, y: function(x, y, ids).clone(), (x, y), (x.cos(), y.sin()))


# The last one's second derivative reads no array.
@pytest.mark.parametrize("seed", sorted({*range(COUNT), 137}))
def test_a_program_has_torchs_derivatives(seed):
    print(program := dataflow.Program(seed, is_smooth=True))
    kernel = program.kernel()
    for attempt in range(2):
        arguments = program.arguments(attempt)
        if seed % 3:
            both = (reverse_mode(f, *arguments, seed % 3) for f in (kernel, program.expected))
        else:
            both = (forward_mode(f, *arguments) for f in (kernel, program.expected))
        assert_close(*both)


def test_a_gradient_reads_no_index_past_the_end():
    """Its branch on `x[.., ids[i + 1]]` lies within one on `i + 1 < n`, which must come first."""
    print(program := dataflow.Program(115, is_smooth=True, sizes=(2, 4, 6)))
    x, y, ids = program.arguments()
    ids = torch.from_numpy(guarded(ids.numpy(), at_end=True))
    assert_close(*(reverse_mode(f, x, y, ids, 1) for f in (program.kernel(), program.expected)))
