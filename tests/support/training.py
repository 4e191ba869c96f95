"""Trains a kernel through its derived gradient, with arrays that have no autograd of their own."""

import operator

import numpy as np
from numpy.testing import assert_allclose
from tvm import topi

import dlhub
from dlhub._kernels.kernel import core_of


def check_training(to_gpu, run=operator.call):
    """Plain descent on the squared distance between a softmax and its target."""

    @dlhub.kernel(signature="x: T[n, m], target: T[n, m]")
    def loss(x, target):
        error = topi.nn.softmax(x) - target
        return topi.sum(error * error)

    x, target = np.zeros((2, 3), np.float32), np.float32([[1, 0, 0], [0, 0.5, 0.5]])
    ((_, derived),) = core_of(loss.specialize(x, target)).gradients()
    backward = dlhub.Kernel(derived.program, derived.signature)
    for _ in range(3):
        given = {"value": [x, target], "seed": {2: np.ones((), np.float32)}}
        arrays = [given[kind][position] for kind, position, _ in derived.wiring.sources]
        gradient = run(backward, *map(to_gpu, arrays))[0].get()
        p = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        assert_allclose(
            gradient, 2 * p * (p - target - (p * (p - target)).sum(1)[:, None]), atol=1e-6
        )
        x = x - gradient
    assert loss(*map(to_gpu, (x, target))).get() < 0.4
