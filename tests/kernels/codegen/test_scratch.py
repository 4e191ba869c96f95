"""A kernel's own buffers."""

import pickle

import numpy as np
import psutil
import pytest
from tvm import te

import dlhub
from support.kernels import named, script, size
from support.processes import run_python

REVERSING = """
@T.prim_func(s_tir=True)
def reverse(handle: T.handle):
    n, m = T.int64(), T.int64()
    x = T.match_buffer(handle, (n, m), "int32")
    for i in T.parallel(n):
        row = T.alloc_buffer((m,), "int32")
        for j in range(m):
            row[j] = x[i, j]
        assert row[0] >= 0, "it is negative"
        for j in range(m):
            x[i, j] = row[m - 1 - j]
"""
SQUARING = """
@T.prim_func(s_tir=True)
def square(x: T.Buffer((1,), "int32"), n: T.{}):
    table = T.alloc_buffer((n, n), "int32")
    table[n - 1, n - 1] = 7
    x[0] = table[n - 1 - x[0], n - 1 - x[0]]
"""


def resident():
    return psutil.Process().memory_info().rss


@pytest.fixture(scope="module")
def reverse():
    return dlhub.kernel(script(REVERSING), outputs=[0])


@pytest.mark.parametrize("shape", [(1, 1), (5000, 37), (3, 300_001)])
def test_each_thread_has_its_own(reverse, shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    y = x.copy()
    reverse(y)
    assert (y == x[:, ::-1]).all()


def test_a_failure_returns_the_memory(reverse):
    x = np.full((4, 1 << 20), -1, np.int32)
    for kernel in (reverse, pickle.loads(pickle.dumps(reverse))):
        before = resident()
        for _ in range(50):
            with pytest.raises(RuntimeError, match="it is negative"):
                kernel(x)
        assert resident() - before < 48 << 20


def test_what_is_kept_is_bounded(reverse):
    x = np.ones((1, 12 << 20), np.int32)
    before = resident()
    for length in range(1 << 19, 12 << 20, 1 << 19):
        reverse(x[:, :length])
    assert resident() - before < 80 << 20


def test_a_chain_holds_two_links_at_a_time(tmp_path):
    n = size("n")
    links = [te.placeholder((n,), name="x")]
    for _ in range(12):
        links.append(te.compute((n,), lambda i: links[-1][i] + links[-1][n - 1 - i]))
    dlhub.save(tmp_path / "chain.so", {"chain": dlhub.kernel(named("chain", links[::12]))})
    output = run_python(
        """
        import os, resource, sys
        sys.modules["torch"] = None
        import numpy as np, dlhub
        chain, x = dlhub.load(os.environ["CHAIN"]).chain, np.ones(10 << 20, "f")
        chain(x[:1])
        with open("/proc/self/statm") as sizes:
            pages = int(sizes.read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 5 * x.nbytes, -1))
        print(chain(x)[0])
        """,
        CHAIN=str(tmp_path / "chain.so"),
        TVM_NUM_THREADS="1",
    )
    assert output == "4096.0"


@pytest.mark.parametrize(
    ("dtype", "length", "message"),
    [
        ("int64", 1 << 24, "table does not fit in memory"),
        ("int64", 1 << 32, "table does not fit in memory"),
        ("int32", 1 << 16, "the size of table must fit in an int32"),
    ],
)
def test_too_much_is_refused(dtype, length, message):
    square, x = dlhub.kernel(script(SQUARING.format(dtype)), outputs=[0]), np.zeros(1, np.int32)
    with pytest.raises(dlhub.Error, match=message):
        square(x, length)
    square(x, 100)
    assert x == 7


def test_every_buffer_starts_on_a_cache_line():
    locate = script("""
@T.prim_func(s_tir=True)
def locate(x: T.Buffer((3,), "uint64"), n: T.int64):
    small, odd = T.alloc_buffer((17,), "float32"), T.alloc_buffer((65,), "int8", scope="local")
    large = T.alloc_buffer((n,), "float32")
    x[0] = T.call_extern("uint64", "labs", small.data)
    x[1] = T.call_extern("uint64", "labs", odd.data)
    x[2] = T.call_extern("uint64", "labs", large.data)
""")
    addresses = np.ones(3, np.uint64)
    dlhub.kernel(locate, outputs=[0])(addresses, 5)
    assert not (addresses % 64).any()


def test_a_library_with_threads_and_scratch_memory_needs_no_dlhub(reverse, tmp_path):
    dlhub.save(tmp_path / "reverse.so", {"reverse": reverse})
    output = run_python(
        """
        import os, sys
        sys.modules["torch"] = sys.modules["tvm"] = sys.modules["dlhub"] = None
        import numpy as np, tvm_ffi
        reverse = tvm_ffi.load_module(os.environ["LIBRARY"])["reverse"]
        x = np.arange(300_000, dtype=np.int32).reshape(-1, 3)
        reverse(x)
        print(x[-1])
        try:
            reverse(-x)
        except RuntimeError as error:
            print(error)
        """,
        LIBRARY=str(tmp_path / "reverse.so"),
    )
    assert output.splitlines() == ["[299999 299998 299997]", "it is negative"]
