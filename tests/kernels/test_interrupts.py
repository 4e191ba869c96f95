"""An interrupt while dlhub traces or compiles stays what it is, and the next call works."""

import asyncio
import contextlib
import itertools
import shutil
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from tvm import te

import dlhub
from dlhub._compiler.compile import forget_builds
from dlhub._libraries import cache
from support import kernels
from support.comparison import exported

X = torch.tensor([1.0, 2, 3])


@contextlib.contextmanager
def interrupting(error, position):
    """Raise `error` in the Python function that is called by TVM's C++ at this position."""
    count = itertools.count()
    forget_builds()  # or an earlier run's code might be found, and nothing compiled
    if folder := cache.folder():
        shutil.rmtree(folder, ignore_errors=True)

    def on_call(frame, event, argument):
        # The C++ of a walk or a map leaves no frame between its caller and its callback.
        caller = frame.f_back.f_code.co_name
        is_callback = caller in ("structural_walk", "structural_map")
        if is_callback and "dlhub" in frame.f_globals["__name__"] and next(count) == position:
            raise error

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)


def reading(path):
    return lambda: assert_close(dlhub.kernel(kernels.add())(X, X), 2 * X)


def compiling(path):
    kernel = dlhub.kernel(kernels.add())
    return lambda: assert_close(kernel(X, X), 2 * X)


def tracing(path):
    kernel = dlhub.kernel(lambda x: x * x)
    return lambda: assert_close(kernel(X), X * X)


def deriving(path):
    kernel = dlhub.kernel(lambda x: te.compute(x.shape, lambda i: te.sin(x[i])))
    kernel(X)
    return lambda: assert_close(torch.func.grad(lambda x: kernel(x).sum())(X), X.cos())


def modelling(path):
    program = exported(lambda _, x: x.softmax(0), X)
    return lambda: assert_close(dlhub.model(program)(X), X.softmax(0))


def saving(path):
    kernel = dlhub.kernel(kernels.add())

    def run():
        dlhub.save(path, {"add": kernel}, target="native", gradients=True)
        assert_close(dlhub.load(path).add(X, X), 2 * X)

    return run


@pytest.mark.parametrize("work", [reading, compiling, tracing, deriving, modelling, saving])
def test_ctrl_c_in_a_callback_of_tvms_stays_ctrl_c(work, tmp_path):
    for position in (0, 3, 20, 60):
        run = work(tmp_path / f"{position}.so")
        with pytest.raises(KeyboardInterrupt), interrupting(KeyboardInterrupt(), position):
            run()
        run()


@pytest.mark.parametrize("code", [None, 0, 3, -1, "stopped"])
def test_an_exit_keeps_its_code(code):
    run = compiling(None)
    with pytest.raises(SystemExit) as caught, interrupting(SystemExit(code), 0):
        run()
    assert caught.value.code == code
    run()


def test_any_class_of_interrupt_keeps_its_class():
    run = compiling(None)

    class Deadline(BaseException):
        def __init__(self, seconds, task):
            super().__init__(f"{task} took {seconds} s")

    for error in (asyncio.CancelledError("enough"), Deadline(3, "it")):
        with pytest.raises(type(error), match=str(error)), interrupting(error, 0):
            run()
    run()


def test_a_failure_is_no_interrupt_while_an_earlier_one_is_handled():
    kernel = dlhub.kernel(kernels.add(), schedule=False)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(dlhub.Error, match="broken"), interrupting(ValueError("broken"), 0):
            kernel(np.ones(2, "f4"), np.ones(2, "f4"))
