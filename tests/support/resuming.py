"""A pytest plugin for a borrowed GPU, whose time may end at any moment.

Each result is appended to results.txt at once. A test that hangs, crashes or kills the GPU's
context ends the process, and the next run goes on after it. A last line says that all were tried.
"""

import collections
import faulthandler
import os
from pathlib import Path

import pytest

from dlhub._cuda import driver

RESULTS = Path("results.txt")
SECONDS = float(os.environ.get("DLHUB_GPU_TEST_SECONDS", 45))
STARTED, END = "STARTED ", "ALL TRIED"
FIRST = ("test_saved", "test_scratch", "test_races", "test_jax", "test_graphs")


def write(text):
    with RESULTS.open("a") as results:
        print(text, file=results)


def pytest_collection_modifyitems(items):
    """One case of every test comes before the second of any."""
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    tried = {line.removeprefix(STARTED) for line in lines if line.startswith(STARTED)}
    cases, order = collections.Counter(), {}
    for item in items:
        cases[item.function] += 1
        order[item] = cases[item.function], [*FIRST, item.path.stem].index(item.path.stem)
    items[:] = [item for item in sorted(items, key=order.get) if item.nodeid not in tried]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    write(STARTED + item.nodeid)
    with RESULTS.open("a") as results:
        faulthandler.dump_traceback_later(SECONDS, exit=True, file=results)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        write(f"{report.outcome.upper()} {report.nodeid}\n{report.longreprtext}".rstrip())
    if report.failed and _is_context_dead():
        os._exit(1)


def _is_context_dead():
    return driver.current_context() and driver.library().cuCtxSynchronize()


def pytest_sessionfinish(exitstatus):
    if exitstatus in (
        pytest.ExitCode.OK,
        pytest.ExitCode.TESTS_FAILED,
        pytest.ExitCode.NO_TESTS_COLLECTED,
    ):
        write(END)
