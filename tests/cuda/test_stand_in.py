"""Runs real TVM CUDA kernels against the stand-in driver. This shows ordering, not hardware.

The stand-in must be there when a process starts, so the scenarios run in one of their own, and each
one's outcome is reported here. `-k` chooses among them as usual.
"""

import functools
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
SCENARIOS = HERE / "scenarios"


@functools.cache
def libraries():
    folder = tempfile.TemporaryDirectory()
    runpy.run_path(str(HERE / "stand_in" / "build.py"))["build"](Path(folder.name))
    return folder


def pytest_under_the_stand_in(*arguments):
    paths = {"LD_LIBRARY_PATH": libraries().name, "PYTHONPATH": str(HERE)}
    paths = {key: ":".join(filter(None, [path, os.getenv(key)])) for key, path in paths.items()}
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        env=os.environ | paths,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def pytest_generate_tests(metafunc):
    done = pytest_under_the_stand_in("--collect-only", SCENARIOS)
    assert done.returncode == 0, done.stdout
    found = [line.partition("/scenarios/")[2] for line in done.stdout.splitlines() if "::" in line]
    assert found, done.stdout
    metafunc.parametrize("scenario", found, ids=lambda name: name.replace(".py::", "-"))


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """The chosen scenarios' problems, by name, and all that their process printed."""
    items = [item for item in request.session.items if item.path == request.path]
    chosen = [f"{SCENARIOS}/{item.callspec.params['scenario']}" for item in items]
    report = tmp_path_factory.mktemp("scenarios") / "report.xml"
    done = pytest_under_the_stand_in(f"--junit-xml={report}", *chosen)
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), done.stdout
    problems = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}.py::{case.get('name')}"
        problems.setdefault(name, []).extend(problem.text or problem.tag for problem in case)
    return problems, done.stdout


def test_the_scenario_passes(scenario, run):
    problems, output = run
    if found := problems.get(scenario, [f"It did not run.\n{output}"]):
        pytest.fail("\n".join(found), pytrace=False)
