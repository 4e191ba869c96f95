"""Math functions as arithmetic that every lane can do at once.

Each reduces its argument to a short interval, and takes a minimax polynomial there. All but
`sigmoid` are for float32 alone. `make test-math` checks them over every value.
"""

import math
from collections.abc import Callable, Sequence

from dlhub._compiler.cpu.math.llvm_ir import Value

# Adding one rounds a small number to an integer, which is then in the sum's low bits.
_ROUNDER, _WIDE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52
_FRACTION, _BIAS, _SIGN = 23, 127, -(2**31)
_SQRT_HALF = 0x3F3504F3
_LN2, _LOG2_E = math.log(2), math.log2(math.e)
# Sums whose first part is short enough for its multiples to be exact.
_LN2_PARTS = tuple(map(float.fromhex, ("0x1.62e4p-1", "0x1.7f7d1cp-20")))
_WIDE_QUADRANT = tuple(map(float.fromhex, ("0x1.921fb544p0", "0x1.0b4611a626331p-34")))
_FUSED_QUADRANT = tuple(map(float.fromhex, ("0x1.921fb6p0", "-0x1.777a5cp-25", "-0x1.ee59dap-50")))
_MAX_ANGLE = 2.0**20

# Coefficients, lowest power first, each with what it approximates.
# (exp(r) - 1 - r) / r², for |r| < ln(2) / 2
_EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# (2^r - 1) / r, for |r| < 1/2
_WIDE_EXP2 = (
    *(0.69314720285597, 0.240226479137194, 0.05550332469905),
    *(0.00961843734549447, 0.00133988747729913, 0.000153533654701118),
)
# (log(1 + f) - f) / f², for √½ < 1 + f < √2
_LOG = (
    *(-0.4999999, 0.3333395, -0.25001794, 0.19962054),
    *(-0.16569693, 0.14917445, -0.14312837, 0.087425716),
)
# log2(1 + f) / s in s², where s = f / (f + 2)
_WIDE_LOG2 = (
    *(2.88539008179012, 0.961796673277606, 0.57708359737945),
    *(0.411671990020226, 0.340743250249619),
)
# erf(x) / x - 1 in x², for x < 1; and the eighth root of 1 - erf(x) in x - 1, for 1 < x < 4
_ERF = (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163)
_ERF_TAIL = (
    *(0.7935802, -0.26178005, -0.040441424, 0.0186296),
    *(0.0028248944, -0.0015705954, 0.00014983854),
)
# (sin(r) - r) / r³ and (cos(r) - 1) / r², in r², for |r| < 0.85
_SIN = (-0.16666648, 0.008331745, -0.00019461509)
_COS = (-0.5, 0.041666634, -0.0013886781, 2.4374356e-05)


def exp(x: Value) -> Value:
    # At the lower end the scale is 0 itself: some CPUs take long over a product that underflows.
    twice_biased, r = _in_octaves(x.clamped(-176, 89), 2 * _BIAS)
    return _scaled(_polynomial(r, (1, 1, *_EXP)), twice_biased)


def exp2(x: Value) -> Value:
    x = x.clamped(-2 * _BIAS, 129)
    rounded = x + (_ROUNDER + 2 * _BIAS)
    r = (x - (rounded - (_ROUNDER + 2 * _BIAS))) * _LN2
    return _scaled(_polynomial(r, (1, 1, *_EXP)), rounded.bits)


def sigmoid(x: Value, exp: Callable[[Value], Value] = exp) -> Value:
    small = exp(-abs(x))  # it can't overflow, which would lose the smallest results
    return small.unless(x > 0, 1) / (small + 1)


def tanh(x: Value) -> Value:
    size = abs(x).clamped(None, 10)
    biased, r = _in_octaves(size + size, _BIAS)
    scale = (biased << _FRACTION).as_float
    expm1 = (r * r).fma(_polynomial(r, _EXP), r).fma(scale, scale - 1)
    return (expm1 / (expm1 + 2)).with_sign_of(x)


def erf(x: Value) -> Value:
    size = abs(x).clamped(None, 4)
    near_zero = size.fma(_polynomial(size * size, _ERF), size)
    eighth_root = _polynomial(size - 1, _ERF_TAIL)
    fourth_root = eighth_root * eighth_root
    square_root = fourth_root * fourth_root
    return (size < 1).select(near_zero, square_root.fma(-square_root, 1)).with_sign_of(x)


def log(x: Value) -> Value:
    exponent, f = _exponent_and_fraction(x)
    return exponent.fma(_LN2, _log1p_near_zero(f))


def log2(x: Value) -> Value:
    exponent, f = _exponent_and_fraction(x)
    return _log1p_near_zero(f).fma(_LOG2_E, exponent)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return (log(rounded) + lost.unless(_is_nan(lost), 0)).unless(rounded.equals(1), x)


def sin(x: Value) -> Value:
    near = (_sine(abs(x), 0).bits ^ (x.bits & _SIGN)).as_float
    return _unless_far(near, "sinf", x)


def cos(x: Value) -> Value:
    return _unless_far(_sine(abs(x), 1), "cosf", x)


def power(x: Value, y: Value) -> Value:
    """2 to the y log2|x|, in float64, which leaves float32's last bit right nearly always."""
    exponent, f = map(_widened, _exponent_and_fraction(abs(x)))
    s = f / (f + 2)
    logarithm = (s.fma(_polynomial(s * s, _WIDE_LOG2), exponent) * _widened(y)).clamped(-200, 200)
    rounded = logarithm + (_WIDE_ROUNDER + 1023)
    r = logarithm - (rounded - (_WIDE_ROUNDER + 1023))
    size = _narrowed(_polynomial(r, (1, *_WIDE_EXP2)) * (rounded.bits << 52).as_float)

    count = abs(y).clamped(None, 2.0**24)  # from there on every float is even
    offset = count.like(0).unless(count < 2.0**23, 2.0**23)
    whole = count + offset
    is_integer = (whole - offset).equals(count)
    signed = (size.bits | (x.bits & (whole.bits << 31))).as_float
    is_negative = (x < 0) & (x > -math.inf)
    result = is_integer.select(signed, size.unless(is_negative, math.nan))
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
    return result.unless(is_one, 1)


def root(x: Value) -> Value:
    """x to the ½, which unlike sqrt is never negative, and is defined at minus infinity."""
    return abs(x.function.intrinsic("sqrt", x)).unless(x.equals(-math.inf), math.inf)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    value = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value.fma(x, coefficient)
    return value


def _reduced(x: Value, count: Value, period: Sequence[float]) -> Value:
    for part in period:
        x = count.fma(-part, x)
    return x


def _in_octaves(x: Value, bias: int) -> tuple[Value, Value]:
    """x as n ln(2) + r: an integer with n + `bias` in its low bits, and r."""
    rounded = x.fma(_LOG2_E, _ROUNDER + bias)
    return rounded.bits, _reduced(x, rounded - (_ROUNDER + bias), _LN2_PARTS)


def _scaled(value: Value, twice_biased: Value) -> Value:
    """`value` times a power of 2, in two steps, since the power alone may not be a float."""
    half = (twice_biased >> 1) << _FRACTION
    return value * half.as_float * ((twice_biased << _FRACTION) - half).as_float


def _exponent_and_fraction(x: Value) -> tuple[Value, Value]:
    """x as 2^e (1 + f), with f near 0. Where there is no such e, it is the logarithm of x."""
    is_subnormal = x < 2.0**-126
    shifted = x.unless(is_subnormal, x * 2.0**_FRACTION).bits - _SQRT_HALF
    f = ((shifted & (2**_FRACTION - 1)) + _SQRT_HALF).as_float - 1
    exponent = (shifted >> _FRACTION).converted("sitofp", "float")
    exponent = exponent.unless(is_subnormal, exponent - _FRACTION)
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return ((x > 0) & (x < math.inf)).select(exponent, special), f


def _log1p_near_zero(f: Value) -> Value:
    return (f * f).fma(_polynomial(f, _LOG), f)


def _sine(x: Value, quadrants: int) -> Value:
    """sin(x + `quadrants` π/2), for x from 0 to _MAX_ANGLE."""
    rounded = x.fma(2 / math.pi, _ROUNDER + quadrants)
    count = rounded - (_ROUNDER + quadrants)
    if x.function.has_fma:
        r = _reduced(x, count, _FUSED_QUADRANT)
    else:
        r = _narrowed(_reduced(_widened(x), _widened(count), _WIDE_QUADRANT))
    square = r * r
    sine, cosine = (square * r).fma(_polynomial(square, _SIN), r), _polynomial(square, (1, *_COS))
    value = sine.unless((rounded.bits << 31) < 0, cosine)
    return (value.bits ^ ((rounded.bits << 30) & _SIGN)).as_float


def _unless_far(near: Value, symbol: str, x: Value) -> Value:
    """A huge angle needs hundreds of π's digits, and the C library has them."""
    function = x.function
    return function.rarely(abs(x) > _MAX_ANGLE, lambda: function.lane_by_lane(symbol, x), near)


def _is_nan(x: Value) -> Value:
    return x.equals(x) ^ 1


def _widened(x: Value) -> Value:
    return x.converted("fpext", "double")


def _narrowed(x: Value) -> Value:
    return x.converted("fptrunc", "float")
