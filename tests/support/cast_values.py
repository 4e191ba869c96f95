"""Values on which two implementations of a cast are likely to differ."""

import ml_dtypes
import numpy as np

import dlhub


def edges(given, wanted):
    """Extremes and random bits of `given`, and its values around the ties of `wanted`."""
    dtype, bits = np.dtype(given), dlhub.DType(given).bits
    if "complex" in given:
        part = "bfloat16" if given == "bcomplex32" else f"float{bits // 2}"
        parts = edges(part, wanted)
        return np.stack([parts, parts[::-1]], 1).view(dtype)[:, 0]
    if given == "bool":
        patterns = np.arange(2, dtype=np.uint8)
    elif bits <= 8:
        patterns = np.arange(2**bits, dtype=np.uint8)
    else:
        unsigned = np.dtype(f"u{dtype.itemsize}")
        random = np.random.default_rng(0).integers(0, 2**bits, 64, unsigned)
        with np.errstate(all="ignore"):
            near = np.concatenate([_landmarks(given), _ties(wanted).astype(dtype)]).view(unsigned)
        patterns = np.concatenate([random, near - 1, near, near + 1])
    values = patterns.view(dtype)
    if "int" in wanted:
        limits = ml_dtypes.iinfo(wanted)
        return values[[limits.min <= int(value) <= limits.max for value in values]]
    return values


def _landmarks(given):
    if "int" in given:
        limits = np.iinfo(given)
        powers = [sign * 2**k for k in (0, 1, 3, 7, 8, 15, 16, 31, 32, 63) for sign in (1, -1)]
        ties = [2**k + 2 ** (k - digits) for k in (30, 62) for digits in (8, 24)] + [2**62 + 2**9]
        every = [0, limits.min, limits.max, *powers, *ties]
        return np.array([each for each in every if limits.min <= each <= limits.max], given)
    limits = ml_dtypes.finfo(given)
    sizes = np.array([0, limits.smallest_subnormal, limits.tiny, limits.max, np.inf, np.nan], given)
    return np.concatenate([sizes, -sizes])


def _ties(wanted):
    if "int" in wanted or wanted in ("float64", "complex128"):
        return np.zeros(0)
    part = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32"}
    limits = ml_dtypes.finfo(part.get(wanted, wanted))
    step, least, most = map(float, (limits.eps, limits.smallest_subnormal, limits.max))
    top = 2 ** np.floor(np.log2(most))
    ones = [scale * (1 + k * step / 2) for scale in (1, top / 2) for k in (1, 3)]
    sizes = np.array([least / 2, least * 1.5, *ones, most, most + top * step / 2])
    return np.concatenate([sizes, -sizes])


def assert_same_bits(found, expected):
    """But for the payloads of NaNs."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    name = found.dtype.name
    if "complex" in name:
        part = "bfloat16" if name == "bcomplex32" else f"float{4 * found.itemsize}"
        found, expected = (np.ascontiguousarray(each).view(part) for each in (found, expected))
    with np.errstate(all="ignore"):
        counts = ~((found != found) & (expected != expected))
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[counts], expected.view(bits)[counts])
