import pytest

import dlhub


@pytest.fixture(autouse=True)
def _restoring_threads():
    before = dlhub.get_num_threads()
    yield
    dlhub.set_num_threads(before)
