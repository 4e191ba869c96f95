"""Each deleter runs exactly once, on every path, on any thread and at exit."""

import ctypes
import gc
import itertools
import sys
import weakref

import mlx.core as mx
import numpy as np
import pytest
import torch
import tvm_ffi

import dlhub
from support import dlpack, kernels
from support.arrays import FRAMEWORKS, address, aligned, filled
from support.processes import run_python


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("target", [*FRAMEWORKS, "dlpack"])
def test_the_deleter_runs_when_the_last_user_goes(target, versioned):
    producer = dlpack.Producer(aligned(4), (4,))
    capsule = producer.capsule(versioned=versioned)
    first = dlhub.convert(capsule, target)
    second = dlhub.convert(first, "numpy")
    del first
    assert producer.deletions == 0
    del second
    gc.collect()
    assert producer.deletions == 1


@pytest.mark.parametrize("target", FRAMEWORKS)
def test_a_null_deleter_is_fine(target):
    producer = dlpack.Producer(filled([1, 2]), (2,))
    producer.deleter = dlpack.Deleter()
    assert dlhub.convert(dlhub.convert(producer, target), "numpy").tolist() == [1, 2]


def test_the_deleter_runs_once_on_every_error_path():
    def fail(*_):
        raise KeyError("inside")

    add, failing = dlhub.kernel(kernels.add()), dlhub.kernel(tvm_ffi.convert_func(fail))
    producer = dlpack.Producer(aligned(8), (4,), (2,))
    operations = [
        lambda: dlhub.convert(producer, "tvm", copy=False),
        lambda: dlhub.convert([producer, np.array(["text"])], "torch"),
        lambda: add(producer, aligned(5)),
        lambda: add(producer, aligned(4), copy=False),
        lambda: failing(producer),
    ]
    for count, operation in enumerate(operations, 1):
        with pytest.raises((dlhub.Error, KeyError)):
            operation()
        gc.collect()
        # The native path exports it too, before it leaves the refusal to the plan.
        assert producer.deletions == len(producer.exports) >= count


def test_a_python_deleter_may_run_while_an_exception_is_pending():
    producer = dlpack.Producer(aligned(4), (4,))
    with pytest.raises(ZeroDivisionError):
        [dlhub.convert(producer, "numpy"), 1 // 0]
    assert producer.deletions == 1


def test_the_deleter_may_run_on_a_thread_that_python_does_not_know():
    x = np.ones(4)
    alive, capsule = weakref.ref(x), dlhub.convert(x, "dlpack")
    exported = dlpack.managed(capsule)
    dlpack.rename_capsule(capsule, b"used_dltensor_versioned")
    del x
    libc, thread = ctypes.PyDLL(None), ctypes.c_void_p()  # the GIL stays held: no deadlock
    libc.pthread_create(ctypes.byref(thread), None, exported.deleter, ctypes.byref(exported))
    libc.pthread_join(thread, None)
    dlhub.convert(np.ones(1), "dlpack")
    assert alive() is None


@pytest.mark.parametrize(("one", "other"), list(itertools.combinations([*FRAMEWORKS, "dlpack"], 2)))
def test_round_trips_build_no_chain(one, other):
    root = aligned(16)
    x = dlhub.convert(root, one)
    for _ in range(2000):
        x = dlhub.convert(dlhub.convert(x, other, readonly=True), one, readonly=True)
    view = dlhub.view(x)
    assert view.data_ptr == address(root)
    assert view._owner is root
    assert sys.getrefcount(root) < 12


def test_round_trips_of_slices_build_no_chain():
    x = root = np.zeros(3000)
    for _ in range(2000):
        x = dlhub.convert(dlhub.convert(x[:], "torch")[1:], "numpy")[:]
    assert (len(x), dlhub.view(x)._owner.base) == (1000, root)


def test_a_chain_through_other_libraries_unwinds_without_recursion():
    x = root = np.ones(4)
    alive = weakref.ref(root)
    for _ in range(100_000):
        x = np.from_dlpack(dlhub.view(x))
    del x, root
    assert alive() is None


def test_what_a_function_keeps_stays_valid():
    kept = []
    keep = dlhub.kernel(tvm_ffi.convert_func(kept.append), "x: f32[n]")
    for source in (torch.arange(1e5), torch.arange(1e5), torch.arange(2e5)[::2] / 2):
        keep(source)
        source.set_()
    litter = [mx.zeros(100_000), torch.zeros(100_000), torch.zeros(100_000)]
    for tensor in kept:
        assert np.array_equal(dlhub.convert(tensor, "numpy"), np.arange(1e5)), litter


@pytest.mark.slow
def test_exit_with_exports_and_calls_in_flight():
    output = run_python("""
        import functools, os, threading, time
        import jax.numpy as jnp, numpy as np, tvm_ffi.testing, dlhub

        # A method would refer to these globals, in a cycle that no collector can see through.
        class Last(np.ndarray):
            __del__ = staticmethod(functools.partial(os.write, 1, b"released "))

        targets = ("torch", "tvm", "dlpack")
        kept = [dlhub.convert(Last(16), to, align=8, copy=False) for to in targets]
        busy = jnp.sin(dlhub.convert(np.ones(1 << 22, "f"), "jax"))
        call = dlhub.kernel("testing.nop")

        # No tensors here: torch by itself aborts if a daemon thread frees one at exit.
        def spin(call=call, convert=dlhub.convert, x=np.ones(1 << 16)):
            while True:
                call(x), call(x[::-1]), convert(x[::-1], "tvm"), convert(x, "tvm", align=128)

        # Its globals are its own, so that this module's can be cleared.
        spin = type(spin)(spin.__code__, {}, argdefs=spin.__defaults__)
        for _ in range(4):
            threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.2)
        os.write(1, b"exiting ")
    """)
    assert output.split() == ["exiting", "released", "released", "released"]
