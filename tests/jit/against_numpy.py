"""Compares functions under `jit` with the same functions under NumPy."""

import inspect

import numpy as np

import dlhub

TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}


def leaves(result):
    if isinstance(result, list | tuple):
        return [leaf for each in result for leaf in leaves(each)]
    return [np.asarray(result)]


def assert_like_numpy(found, wanted):
    for result, expected in zip(leaves(found), leaves(wanted), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if tolerance := TOLERANCES.get(str(expected.dtype)):
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance / 4)
        else:
            np.testing.assert_array_equal(result, expected)


def picked(case, arrays):
    """A case's parameters name its arrays. It gets copies, which it may write."""
    return [arrays[name].copy() for name in inspect.signature(case).parameters]


def in_numpy(case, arrays):
    with np.errstate(all="ignore"):
        return case(*picked(case, arrays))


def in_one_kernel(cases, arrays):
    """Each case's result. They share a kernel, as compiling one takes far longer than a case."""
    used = {name: arrays[name] for case in cases for name in inspect.signature(case).parameters}
    return dlhub.jit(lambda **traced: [case(*picked(case, traced)) for case in cases])(**used)
