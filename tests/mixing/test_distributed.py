"""DDP, FSDP, collectives and DTensors, in two real processes. The checks are in processes.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from mixing.processes import CHECKS

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One pair runs every check, since starting takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    path = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "mixing.processes", str(rank), folder],
                env=os.environ | settings,
                stdout=log,
                stderr=log,
            )
            for rank in range(2)
        ]
    try:
        for rank in ranks:
            rank.wait(600)
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_in_two_processes(folder, name):
    has_passed = [(folder / f"{name}-{rank}").exists() for rank in range(2)]
    assert has_passed == [True, True], (folder / "log").read_text()
