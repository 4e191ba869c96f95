"""A Relax model, whose VM takes its intermediates and its results from one pool."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu
from stand_in.frameworks import cupys, jaxlike, plain, torchlike
from stand_in.kernels import model

X = np.arange(8, dtype=np.float32)


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("source", [torchlike, plain, jaxlike], ids=lambda each: each.name)
def test_results_stay_right_while_the_pool_is_reused_on_other_streams(source, device):
    for turn in range(3):
        stream = gpu.Stream(device)
        with torchlike.on(stream), plain.on(stream), cupys.on(gpu.Stream(device)):
            with gpu.logged() as log:
                same, other = (
                    model(source.array(X + turn, device), to=to) for to in (None, "cupy")
                )
            assert set(log.launches) == {(device, 0 if source is jaxlike else stream.ptr)}
            assert log.host_waits == []
            equal(same.get(), 3 * (X + turn) + 1)
            equal(other.get(), 3 * (X + turn) + 1)


def test_threads_on_their_own_streams_share_the_pool_in_order():
    results = []

    def run():
        with torchlike.on(gpu.Stream()):
            results.append(model(torchlike.array(X)))

    for _ in range(3):
        thread = threading.Thread(target=run)
        thread.start(), thread.join()
    gpu.synchronize()
    equal([result.get() for result in results], [3 * X + 1] * 3)
