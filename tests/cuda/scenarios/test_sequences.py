"""Seeded random sequences of calls, conversions and deletions, with the GPU lagging or not."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu
from stand_in.frameworks import Array, cupy, cupys, framework_of, jaxlike, plain, torchlike
from stand_in.kernels import add, model, pooled, with_scratch

import dlhub

X = np.arange(8, dtype=np.float32)
FRAMEWORKS = [torchlike, cupys, plain, jaxlike]
TARGETS = [*(each.name for each in FRAMEWORKS), "tvm"]


def step(chance, arrays, streams):
    """An array and the values that it must hold."""
    (x, a), (y, b) = chance.choices(arrays, k=2)
    to, stream = chance.choice(TARGETS), chance.choice([None] * 3 + streams)
    options = {"to": chance.choice([to, None]), "stream": stream}
    match chance.randrange(8):
        case 0:
            return chance.choice(FRAMEWORKS).array(X), X
        case 1:
            copy = chance.choice([None, True])
            return dlhub.convert(x, to, copy=copy, readonly=True, stream=stream), a
        case 2:
            return dlhub.view(x), a
        case 3:
            return chance.choice([pooled, with_scratch])(x, **options), 2 * a[::-1]
        case 4:
            return model(x, **options), a + a + a + 1
        case 5 if isinstance(x, Array | cupy.ndarray) and framework_of(x) is not jaxlike:
            return x[::-1], a[::-1]
    return add(x, y, **options), a + b


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_is_ordered_and_right(seed):
    chance = random.Random(seed)
    streams = [gpu.legacy(), gpu.Stream(), gpu.Stream(), gpu.Stream(blocking=True)]
    one, two, three = chance.choices(streams, k=3)
    with torchlike.on(one), cupys.on(two), plain.on(three):
        arrays = [(each.array(X), X) for each in FRAMEWORKS]
        for _ in range(150):
            made = step(chance, arrays, [*streams, streams[1].ptr])
            arrays[chance.randrange(len(arrays))] = made
            if chance.random() < 0.1:
                gpu.finish()
            if chance.random() < 0.05:
                equal(dlhub.convert(made[0], "numpy"), made[1])
        for array, values in arrays:
            equal(dlhub.convert(array, "numpy"), values)
