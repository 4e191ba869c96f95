"""Settings that must come before the frameworks are imported."""

import os
import sys

import hypothesis
import pytest

os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_builds():
    """No test is given the code of a kernel that another one has left alive."""
    if route := sys.modules.get("dlhub._compiler.compile"):
        route.forget_builds()


def pytest_collection_modifyitems(items):
    """The lack of a GPU is the only reason for which a test is skipped."""
    import dlhub

    try:
        dlhub._cuda.driver.device_count()
    except dlhub.ExchangeError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"it {error}"))
