import functools

import pytest

import dlhub


@pytest.fixture(params=[True, False], ids=["scheduled", "as written"])
def kernel(request):
    """`dlhub.kernel`, with a schedule and without."""
    return functools.partial(dlhub.kernel, schedule=request.param)
