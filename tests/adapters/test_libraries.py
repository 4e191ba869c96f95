"""Any library with `from_dlpack` as a target. tests/libraries has the large ones."""

import json
import types

import array_api_strict as xp
import mlx.core as mx
import numpy as np
import pytest

import dlhub
from dlhub._arrays import registry
from support import kernels, libraries
from support.arrays import filled

LIBRARIES = {
    "mlx": (mx, mx.array, np.array),
    "array_api_strict": (xp, xp.asarray, np.asarray),
}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for name in ("_by_name", "_registered"):
        monkeypatch.setattr(registry, name, getattr(registry, name).copy())
    yield
    registry._forget_types()


@pytest.mark.parametrize(("module", "make", "to_numpy"), LIBRARIES.values(), ids=LIBRARIES)
class TestALibrary:
    def test_it_is_a_source(self, module, make, to_numpy):
        libraries.check_as_a_source(make)

    def test_its_module_or_an_array_is_a_target(self, module, make, to_numpy):
        example = make(libraries.VALUES)
        for to in (module, example):
            libraries.check_as_a_target(to, to_numpy)
        add, x = dlhub.kernel(kernels.add()), filled([1, 2])
        for to in (module, module, example):
            assert type(add(x, x, to=to)) is type(example)

    def test_one_line_makes_it_first_class(self, module, make, to_numpy):
        libraries.check_once_registered(module, make, to_numpy)


def test_a_dtype_that_the_library_would_narrow_is_refused():
    library = types.ModuleType("narrowing")
    library.from_dlpack = lambda view: xp.asarray(np.from_dlpack(view).astype("f"))
    assert dlhub.convert(filled([1]), library)[0] == 1
    with pytest.raises(dlhub.ExchangeError, match="dtype that narrowing has, got float64"):
        dlhub.convert(np.ones(1), library)


def test_a_module_with_no_working_from_dlpack_is_refused():
    with pytest.raises(dlhub.ArgumentError, match="got 'json'"):
        dlhub.convert(np.ones(1), json)
    with pytest.raises(dlhub.ArgumentError, match="has from_dlpack, got json"):
        dlhub.register_adapter(json)
    broken = types.ModuleType("broken")
    broken.from_dlpack = lambda view: 1 / 0
    with pytest.raises(dlhub.ArgumentError, match="raised ZeroDivisionError"):
        dlhub.convert(np.ones(1), broken)
