"""A seeded sample of `make test-operators`, which also holds the manual's list to be true."""

import os
import re
from pathlib import Path

from operators.manual import listed_as_refused
from support.processes import run_python


def sweep(*arguments):
    """In a process of its own, since importing torch's database changes torch's settings."""
    source = f"from operators.sweep import main; raise SystemExit(main({arguments!r}))"
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    return run_python(source, PYTHONPATH=path)


def test_a_sample_of_torchs_database_is_right():
    summary = sweep("--some", "20", "--seed", "1", "--jobs", "1").splitlines()[-1]
    assert int(re.search(r"^20 operators, .*: (\d+) right", summary)[1]) > 40


def test_what_the_manual_lists_is_refused():
    names = listed_as_refused()
    output = sweep(*names, "--dtypes", "1", "--jobs", "1")
    assert set(re.findall(r"^refused: (\S+) ", output, re.MULTILINE)) == set(names)
