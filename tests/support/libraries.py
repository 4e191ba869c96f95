"""What must hold of any library that has `from_dlpack`."""

import numpy as np
import pytest

import dlhub
from support import arrays, kernels

VALUES = np.float32([[1, 2, 3], [4, 5, 6]])


def check_as_a_source(make):
    """`make` gives the library's array from NumPy's. The first one teaches the native path."""
    for target in arrays.FRAMEWORKS:
        for dtype in ("float32", "int32", "uint8", "bool"):
            expected = VALUES.astype(dtype)
            result = dlhub.convert(make(expected.copy()), target)
            litter = [make(np.zeros_like(expected)) for _ in range(4)]
            arrays.assert_same(result, expected)
            del litter
    add = dlhub.kernel(kernels.add())
    for _ in range(2):
        assert add(make(VALUES[0]), VALUES[1]).tolist() == [5, 7, 9]


def check_as_a_target(to, to_numpy):
    """Every layout and dtype arrives with its values, or is refused by name."""
    for layout in arrays.LAYOUTS.keys() - {"rank 32"}:
        array, expected = arrays.make("numpy", layout, "float32")
        try:
            arrays.assert_same(to_numpy(dlhub.convert(array, to)), expected)
        except dlhub.ExchangeError:
            assert layout in ("0-d", "empty")
    for dtype in ("bool", "int8", "uint16", "int64", "float16", "float64", "complex64"):
        array, expected = arrays.make("numpy", "contiguous", dtype)
        try:
            arrays.assert_same(to_numpy(dlhub.convert(array, to)), expected)
        except dlhub.ExchangeError as error:
            assert dtype in str(error)  # noqa: PT017
    for source in arrays.FRAMEWORKS:
        result = dlhub.convert({"x": arrays.in_framework(source, VALUES)}, to)
        arrays.assert_same(to_numpy(result["x"]), VALUES)

    x = arrays.filled(VALUES)
    result, is_copied = dlhub.convert(x, to), dlhub.explain(x, to).copies
    x[0, 0] = 9
    assert to_numpy(result)[0, 0] == (1 if is_copied else 9)
    if is_copied:
        with pytest.raises(dlhub.ExchangeError, match="copy=False"):
            dlhub.convert(x, to, copy=False)


def check_once_registered(module, make, to_numpy):
    add, x = dlhub.kernel(kernels.add()), make(VALUES[0])
    assert arrays.framework_of(add(x, x)) == "tvm"
    dlhub.register_adapter(module)
    double = dlhub.bridge(lambda tensor: tensor * 2, "torch")
    for _ in range(2):
        for result in (add(x, x), add(VALUES[0], x), double(x)):
            assert type(result) is type(x)
            assert to_numpy(result).tolist() == [2, 4, 6]
    back = dlhub.bridge(lambda given: type(given) is type(x) and given, module)(VALUES)
    arrays.assert_same(back, VALUES)
    name = module.__name__.partition(".")[0]
    assert (type(dlhub.convert(VALUES, name)), dlhub.view(x).framework) == (type(x), name)
