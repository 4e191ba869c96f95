"""Settings that must come before the frameworks are imported."""

import os
import sys
from pathlib import Path

import hypothesis
import pytest

os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["DLHUB_CACHE_DIR"] = ""  # but see `cache_folder`
os.environ["OMP_WAIT_POLICY"] = "passive"  # spinning threads would starve the other workers
sys.path.append(str(Path(__file__).parents[1]))  # for `benchmarks`, after any installed dlhub

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_builds():
    """No test is given the code of a kernel that another one has left alive."""
    if route := sys.modules.get("dlhub._compiler.compile"):
        route.forget_builds()


@pytest.fixture
def cache_folder(tmp_path_factory, monkeypatch):
    """Turns the disk cache on, for this test and its child processes, in an empty folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DLHUB_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _cache_if_asked(request):
    if request.config.getoption("--disk-cache"):
        request.getfixturevalue("cache_folder")


def pytest_addoption(parser):
    parser.addoption("--disk-cache", action="store_true", help="give every test an empty cache")


def pytest_collection_modifyitems(items):
    """The lack of a GPU is the only reason for which a test is skipped."""
    import dlhub

    try:
        dlhub._cuda.driver.device_count()
    except dlhub.ExchangeError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"it {error}"))
