"""A bad index or divisor among the data touches nothing on a GPU, and a later call raises it.

It needs TVM, but no other framework's CUDA build.
"""

import numpy as np
import pytest
import torch
from gpu.test_kernels import on_gpu
from numpy.testing import assert_array_equal
from tvm import te, tirx

import dlhub
from support import kernels
from support.comparison import exported

pytestmark = pytest.mark.gpu

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@dlhub.kernel(signature="table: T[n, d], ids: I[m]")
def gather(table, ids):
    return te.compute((ids.shape[0], table.shape[1]), lambda i, j: table[ids[i], j])


histogram = dlhub.kernel(
    kernels.script("""
@T.prim_func(s_tir=True)
def histogram(bins_handle: T.handle, counts: T.Buffer((5,), "int32")):
    n = T.int64()
    bins = T.match_buffer(bins_handle, (n,), "int32")
    for i in range(n):
        counts[bins[i]] = counts[bins[i]] + 1
""")
)


def to_gpu(*arrays):
    return dlhub.convert(arrays, "tvm", device="cuda")


def part_of(whole, start, stop):
    """The same memory, so that what lies beside the part can be looked at."""
    view = dlhub.view(whole)
    address = view.data_ptr + start * view.nbytes // view.shape[0]
    interface = {"data": (address, False), "shape": (stop - start,), "typestr": "<i4", "version": 3}
    return type("Part", (), {"__cuda_array_interface__": interface, "whole": whole})()


@pytest.mark.parametrize(
    ("bad", "dtype", "shown"),
    [(-1, "int32", "-1"), (4, "int32", "4"), (2**40, "int64", "2147483647 or more")],
)
def test_a_result_that_goes_to_the_host_finds_a_bad_index(bad, dtype, shown):
    message = f"gather: an index must be from 0 to below n, .*table along axis 0, got {shown}\\."
    with pytest.raises(dlhub.ArgumentError, match=message):
        on_gpu(gather, TABLE, np.array([0, bad, 3], dtype))
    assert_array_equal(on_gpu(gather, TABLE, np.array([3, 0], dtype)), TABLE[[3, 0]])


def test_a_later_call_raises_it_once_and_before_it_writes():
    add, x = dlhub.kernel(kernels.add()), np.ones(3, np.float32)
    table, ids, ones, out = to_gpu(TABLE, np.int32([9]), x, 0 * x)
    add(ones, ones)
    gather(table, ids)
    with dlhub._cuda.driver.current(dlhub.Device("cuda")):
        dlhub._cuda.driver.synchronize(0)
    with pytest.raises(dlhub.ArgumentError, match=r"gather: an index .* got 9"):
        add(ones, ones, out)
    assert dlhub.convert(out, "numpy").tolist() == [0, 0, 0]


@pytest.mark.parametrize("bad", [5, -1])
def test_a_store_outside_its_array_is_left_out(bad):
    whole, bins = to_gpu(np.zeros(15, np.int32), np.int32([0, bad, 4, 4]))
    histogram(bins, part_of(whole, 5, 10))
    with pytest.raises(dlhub.ArgumentError, match=f"histogram: an index .* got {bad}"):
        dlhub.convert(whole, "numpy")
    assert dlhub.convert(whole, "numpy").tolist() == [0] * 5 + [1, 0, 0, 0, 2] + [0] * 5


def test_an_index_of_an_index_is_guarded_too():
    twice = dlhub.kernel(lambda x, a, b: te.compute(b.shape, lambda i: x[a[b[i]]]))
    x, a = TABLE[1], np.int32([2, 0, 7, 1])
    assert on_gpu(twice, x, a, np.int32([0, 3])).tolist() == [5, 4]
    for b, culprit in [([1 << 30, 0], "a"), ([2, 0], "x")]:
        with pytest.raises(dlhub.ArgumentError, match=f"the length of {culprit} along axis 0"):
            on_gpu(twice, x, a, np.int32(b))


def test_an_index_that_its_condition_skips_is_no_fault():
    def padded(x, ids):
        return te.compute(ids.shape, lambda i: tirx.if_then_else(ids[i] >= 0, x[ids[i]], 0.0))

    assert on_gpu(dlhub.kernel(padded), TABLE[1], np.int32([-1, 2])).tolist() == [0, 5]


def test_a_shifted_index_under_a_mask_is_checked():
    def shifted(x, mask):
        return te.compute(x.shape, lambda i: tirx.if_then_else(mask[i], x[i + 1], 0.0))

    kernel = dlhub.kernel(shifted, "x: T[n], mask: bool[n]")
    assert on_gpu(kernel, TABLE[1], np.array([True, True, False])).tolist() == [4, 5, 0]
    with pytest.raises(dlhub.ArgumentError, match=r"an index .* got 3"):
        on_gpu(kernel, TABLE[1], np.array([False, False, True]))


@pytest.mark.parametrize("operation", [np.floor_divide, np.mod])
def test_an_integer_divisor_of_zero(operation):
    divide = kernels.each(tirx.floordiv if operation is np.floor_divide else tirx.floormod)
    kernel, a = dlhub.kernel(lambda a, b: divide(a, b), "a: T[n], b: T[n]"), np.int32([7, -7, 0])
    assert_array_equal(on_gpu(kernel, a, np.int32([2, 2, -3])), operation(a, [2, 2, -3]))
    with pytest.raises(dlhub.ArgumentError, match="an integer divisor must not be 0"):
        on_gpu(kernel, a, np.int32([2, 0, -3]))


SEARCH = """
@T.prim_func(s_tir=True)
def search(x: T.Buffer((4,), "int32"), place: T.Buffer((1,), "int64")):
    place[0] = T.int64(0)
    while x[place[0]] != 5:
        place[0] = place[0] + 1
"""

ROW_SUMS = """
@T.prim_func(s_tir=True)
def row_sums(x: T.Buffer((3,), "float32"), ends: T.Buffer((3,), "int32"), y: T.Buffer((2,))):
    for i in range(2):
        y[i] = 0
        for k in range(ends[i], ends[i + 1]):
            y[i] = y[i] + x[k]
"""


def test_a_search_that_leaves_its_array_ends():
    search = dlhub.kernel(kernels.script(SEARCH), outputs="place")
    x, lacking, place = to_gpu(np.int32([1, 2, 5, 4]), np.int32([1, 2, 3, 4]), np.int64([0]))
    assert dlhub.convert(search(x, place), "numpy").tolist() == [2]
    with pytest.raises(dlhub.ArgumentError, match=r"search: an index .* got 4"):
        dlhub.convert(search(lacking, place), "numpy")


def test_a_loop_whose_bounds_are_data():
    row_sums = dlhub.kernel(kernels.script(ROW_SUMS))
    assert on_gpu(row_sums, TABLE[1], np.int32([0, 1, 3])).tolist() == [3, 9]
    with pytest.raises(dlhub.ArgumentError, match=r"row_sums: an index .* got 3"):
        on_gpu(row_sums, TABLE[1], np.int32([0, 1, 4]))


def test_a_models_embedding():
    def forward(self, ids):
        return torch.nn.functional.embedding(ids, self.table) + 1

    example, table = torch.zeros(2, dtype=torch.long), torch.tensor(TABLE)
    model = dlhub.model(exported(forward, example, table=table))
    with pytest.raises(dlhub.ArgumentError, match=r"model: an index .* got -1"):
        on_gpu(model, np.array([0, -1]))
    assert_array_equal(on_gpu(model, np.array([3, 1])), TABLE[[3, 1]] + 1)
