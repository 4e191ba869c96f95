import logging

import pytest

import dlhub


@pytest.fixture(autouse=True)
def _restoring_threads():
    before = dlhub.get_num_threads()
    yield
    dlhub.set_num_threads(before)


@pytest.fixture(autouse=True)
def _no_rule_fails(caplog):
    """A failed schedule gives the right values too, so only the log shows it."""
    caplog.set_level(logging.INFO, "dlhub")
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]
