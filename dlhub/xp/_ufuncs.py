"""NumPy's ufuncs, and its other functions of single elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlhub._compiler.arithmetic.requirements import required
from dlhub._compiler.ops import arithmetic, elementwise, functions
from dlhub._compiler.tracing.authors import Unsupported
from dlhub.xp import _dtypes
from dlhub.xp._array import Array
from dlhub.xp._current import context
from dlhub.xp._dispatch import IMPLEMENTATIONS, KEEP_THE_SHAPE, Dispatching, implements, lacking
from dlhub.xp._dtypes import BOOL, FLOAT64, INT64, UINT64, DType, held, is_float
from dlhub.xp._numbers import Number, is_number, kind_of
from dlhub.xp._operands import (
    as_array,
    as_operand,
    common_dtype,
    common_shape,
    converted,
    lengths,
    lowered,
    stretched,
    type_of,
    writable,
)

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "fmod", "remainder", "negative"),
    *("absolute", "maximum", "minimum", "fmax", "fmin", "copysign", "signbit", "isnan", "isinf"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"),
)
_FUNCTIONS = (
    *("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "hypot", "sin", "cos"),
    *("tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "rint"),
)
_MAY_REFUSE = (np.floor_divide, np.remainder, np.fmod, np.power)
_INVERSES = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")

# By a ufunc's name, the function of single elements that computes it.
_OF_ELEMENTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(arithmetic, name) for name in (*_ARITHMETIC, *_COMPARISONS)},
    **{name: getattr(functions, name) for name in _FUNCTIONS},
    **{f"arc{name}": getattr(functions, f"a{name}") for name in _INVERSES},
    "fabs": arithmetic.absolute,
    "square": lambda x: x * x,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "erf": functions.erf,  # these four are SciPy's
    "erfc": functions.erfc,
    "gammaln": functions.lgamma,
    "expit": functions.sigmoid,
}


def _apply(function: Callable[..., Any], operands: list[Any], dtype: DType, result: DType) -> Array:
    shape, given = common_shape(operands), [lowered(each, dtype) for each in operands]
    named = {"dtype": held(dtype), "result_dtype": held(result)}
    return Array(
        elementwise.apply(context(), function, *given, shape=lengths(shape), **named), result
    )


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    """`x` where the condition holds, and `y` elsewhere."""
    if x is None or y is None:
        raise Unsupported("the shape of np.where(condition) depends on its values", KEEP_THE_SHAPE)
    test, a, b = as_array(condition), as_operand(x), as_operand(y)
    dtype, shape = common_dtype(a, b), lengths(common_shape([test, a, b]))
    given = test.tensor, lowered(a, dtype), lowered(b, dtype)
    return Array(elementwise.where(context(), *given, dtype=held(dtype), shape=shape), dtype)


_where = where  # for `copyto`, which has a parameter of that name


def provided(condition: Any, x: Array, message: str) -> Any:
    """`x`, with each call refused in which a condition on data fails. `message` has the remedy."""
    ctx, shape = context(), lengths(common_shape([x, test := as_array(condition, BOOL)]))
    marked = elementwise.apply(
        ctx, lambda holds: required(holds > 0, message), test.tensor, dtype="bool"
    )
    tensor = elementwise.where(ctx, marked, x.tensor, 0, dtype=held(x.dtype), shape=shape)
    return Array(tensor, x.dtype)


def _truth(x: Any) -> Any:
    return as_array(x, BOOL)


def _power(base: Any, exponent: Any) -> Any:
    """A small whole power is a product, which is faster and has a simpler derivative."""
    dtype = common_dtype(base, exponent)
    base = as_array(base, dtype)
    if isinstance(exponent, int | float):
        if not is_float(dtype) and exponent < 0:
            raise ValueError("Integers to negative integer powers are not allowed")
        if exponent in (0.5, -1):
            return np.sqrt(base) if exponent > 0 else 1 / base
        if exponent == 1:
            return +base
        if exponent in (2, 3, 4) or (not is_float(dtype) and exponent > 1):
            square = np.square(_power(base, int(exponent) // 2) if exponent > 3 else base)
            return square * base if exponent % 2 else square
    if is_float(dtype):
        return _apply(functions.power, [base, exponent], dtype, dtype)
    if not isinstance(exponent, int):
        message = "an integer's power must not be negative. Cast the base to a float"
        base = provided(exponent >= 0, base, message)
    shape, given = lengths(common_shape([base, exponent])), lowered(exponent, dtype)
    powers = elementwise.integer_power(context(), base.tensor, given, dtype=dtype.name, shape=shape)
    return Array(powers, dtype)


def _remainder(a: Any, b: Any) -> Any:
    dtype = common_dtype(a, b)
    rest = _apply(arithmetic.remainder, [a, b], dtype, dtype)
    # A zero takes the sign of `b`. Unlike `copysign`, these sums keep its derivative.
    return where(b < 0, -(0 - rest), rest + 0) if is_float(dtype) else rest


def _expm1(x: Any) -> Any:
    """By way of `tanh`, which unlike C's `expm1` has a derivative and a form for vectors."""
    half = np.tanh(x / 2)
    return where(abs(x) < 1e-17, x, where(abs(x) < 0.5, 2 * half / (1 - half), np.exp(x) - 1))


def _cbrt(x: Array) -> Any:
    """One step of Newton's method mends what 1/3 loses by rounding."""
    size = abs(converted(x, FLOAT64))
    root = size ** (1 / 3)
    root = where((size > 0) & (size < math.inf), root - (root - size / (root * root)) / 3, root)
    return np.copysign(converted(root, x.dtype), x)


def _nextafter(a: Any, b: Any) -> Any:
    if held(dtype := common_dtype(a, b)) != dtype.name:
        raise lacking(f"np.nextafter for {dtype}")
    return _apply(functions.nextafter, [a, b], dtype, dtype)


def _log_of_sum(a: Any, b: Any, scale: float) -> Any:
    """`log(exp(scale * a) + exp(scale * b)) / scale`, which doesn't overflow."""
    high, low = np.maximum(a, b), np.minimum(a, b)
    gap = where(high == low, 0, low - high)  # equal infinities have no difference
    return high + np.log1p(np.exp(gap * scale)) / scale


# By a ufunc's name, how it follows from others. The operands come in the ufunc's own dtype.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "power": _power,
    "float_power": _power,
    "remainder": _remainder,
    "expm1": _expm1,
    "cbrt": _cbrt,
    "nextafter": _nextafter,
    "reciprocal": lambda x: 1 / x if is_float(x.dtype) else where(abs(x) == 1, x, 0),
    "sign": lambda x: where(x != x, x, as_array(x > 0, x.dtype) - as_array(x < 0, x.dtype)),
    "heaviside": lambda x, middle: where(x == 0, middle, np.maximum(np.sign(as_array(x)), 0)),
    "isfinite": lambda x: ~(np.isnan(x) | np.isinf(x)),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "logaddexp": lambda a, b: _log_of_sum(a, b, 1.0),
    "logaddexp2": lambda a, b: _log_of_sum(a, b, math.log(2)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
}


def _compared(ufunc: np.ufunc, operands: list[Any], dtypes: list[DType]) -> Any:
    """Integers are compared exactly, whatever their types."""
    dtype, arrays = dtypes[0], [each for each in operands if isinstance(each, Array)]
    if dtype.kind == "O" or (dtype.kind in "iu" and len(arrays) < 2):
        own = arrays[0].dtype
        is_open = own == BOOL or any(isinstance(each, Number) for each in operands)
        dtype = dtypes[1] = INT64 if is_open and own != UINT64 else own
        limits = np.iinfo(dtype)
        for position, each in enumerate(operands):
            if isinstance(each, int) and not limits.min <= each <= limits.max:
                answer = ufunc(*(each > 0, each < 0)[:: 1 - 2 * position])
                return np.full_like(operands[1 - position], answer, BOOL)
    if dtype != dtypes[1]:  # int64 with uint64
        signs = [where(x < 0, -1, 0) for x in operands]
        unsigned = [converted(x, UINT64) for x in operands]
        return where(signs[0] == signs[1], ufunc(*unsigned), ufunc(*signs))
    if held(dtype) != dtype.name:  # `x == 0.1` is about the nearest number that x can hold
        operands = [as_array(each, dtype) for each in operands]
    return _apply(_OF_ELEMENTS[ufunc.__name__], operands, dtype, BOOL)


def _called(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any) -> Any:
    name, operands = ufunc.__name__, [as_operand(each) for each in inputs]
    if name not in _OF_ELEMENTS and name not in _COMPOSED:
        raise lacking(f"np.{name}")
    if all(map(is_number, operands)):
        operands = [as_array(each) for each in operands]
    *dtypes, result = _dtypes.resolved(ufunc, [type_of(each) for each in operands], dtype)
    if name in _COMPARISONS:
        return _compared(ufunc, operands, dtypes)
    if name in _COMPOSED:
        pairs = zip(operands, dtypes, strict=True)
        return _COMPOSED[name](*(x if is_number(x) else converted(x, own) for x, own in pairs))
    is_negation = name == "invert" and result == BOOL
    function = arithmetic.logical_not if is_negation else _OF_ELEMENTS[name]
    return _apply(function, operands, dtypes[0], result)


def harmless(ufunc: np.ufunc, inputs: Sequence[Any], mask: Any) -> Sequence[Any]:
    """The inputs, with 1 for each integer divisor or power that a mask leaves out."""
    if mask is True or ufunc not in _MAY_REFUSE or not isinstance(last := inputs[1], Dispatching):
        return inputs
    dtype = common_dtype(*map(as_operand, inputs))
    return inputs if is_float(dtype) else (inputs[0], where(mask, as_array(last, dtype), True))


@implements(np.ufunc)
def _ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
    name = f"np.{ufunc.__name__}"
    if any(isinstance(x, Dispatching) and not isinstance(x, Array | Number) for x in inputs):
        return NotImplemented  # so NumPy asks the elements that a mask picks
    (out, *others), mask = named.pop("out", (None,)), True
    if method == "__call__":
        mask = named.pop("where", True)
    casting = named.pop("casting", "same_kind")
    if method == "outer":
        a, b = map(as_array, inputs)
        result = ufunc(a[(..., *[None] * b.ndim)], b, **named)
    elif method != "__call__":
        if (found := IMPLEMENTATIONS.get((ufunc, method))) is None:
            raise lacking(f"{name}.{method}")
        result = found(*inputs, **named)
    elif ufunc in IMPLEMENTATIONS:
        result = IMPLEMENTATIONS[ufunc](*inputs, **named)
    elif others or set(named) - {"dtype"}:
        raise lacking(f"{name} with {next(iter(set(named) - {'dtype'}), 'two outputs')}")
    else:
        result = _called(ufunc, harmless(ufunc, inputs, mask), named.get("dtype"))
    if out is not None:
        copyto(out, result, casting, mask)
        return out
    # NumPy leaves the other elements unset.
    return result if mask is True else where(mask, result, np.zeros((), result.dtype))


@implements(np.divmod)
def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target, source = writable(dst), as_operand(src)
    dtype = source.dtype if isinstance(source, Array) else common_dtype(target, source)
    if not _dtypes.can_cast(dtype, target.dtype, casting):
        raise Unsupported(
            f"it can't write {dtype} to an array of {target.dtype} with casting={casting!r}",
            "Make a new array, or cast with .astype",
        )
    values = as_array(source, target.dtype)
    target.write(stretched(values if where is True else _where(where, values, target), target))


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = common_dtype(*map(as_operand, (*choicelist, default)))
    result = as_array(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, as_array(choice, dtype), result)
    return result


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: None = None) -> Any:
    """`x` with each element cast to `dtype`."""
    given, dtype = as_array(x), _dtypes.checked(dtype)
    if given.dtype == dtype and not copy:
        return given
    rounded = elementwise.astype(context(), given.tensor, dtype.name)
    tensor = elementwise.astype(context(), rounded, held(dtype))
    return Array(tensor, dtype, is_row_major=given.is_row_major and not given.is_scalar)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """`a` held between two bounds, either of which may be None."""
    x: Any = as_array(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu":  # a Python int past the dtype's range is no bound
        low = None if isinstance(low, int) and low <= np.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high >= np.iinfo(x.dtype).max else high
    x = x.copy() if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    """To this many decimal places, with ties going to the even digit."""
    x = as_array(a)
    if not is_float(x.dtype) and decimals >= 0:
        return x.copy()
    dtype = x.dtype if is_float(x.dtype) else FLOAT64
    return converted(_apply(lambda v: functions.round_(v, decimals), [x], dtype, dtype), x.dtype)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not is_float(x.dtype):
        return x.copy() if copy else x
    largest = _dtypes.finfo(x.dtype).max
    y = where(x == math.inf, largest if posinf is None else posinf, x)
    y = where(x == -math.inf, -largest if neginf is None else neginf, y)
    (target := x.copy() if copy else x)[...] = where(x != x, nan, y)
    return target


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = as_array(a), b * 1.0 if is_number(b) else as_array(b) * 1.0
    close = ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: x == math.inf)
implements(np.isneginf)(lambda x: x == -math.inf)
implements(np.iscomplexobj)(lambda x: False)
implements(np.isrealobj)(lambda x: True)


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    x, y = as_array(a1), as_array(a2)
    return x.shape == y.shape and (x == y).all()


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    """Whether each of `element` is among `test_elements`."""
    found = (as_array(element)[..., None] == as_array(test_elements).ravel()).any(-1)
    return ~found if invert else found


@implements(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    ids, options = as_array(a), list(choices)
    chosen = _select([ids == i for i in range(len(options) - 1)], options[:-1], options[-1])
    message = "an index of np.choose must be that of a choice. Pass indices that fit"
    return provided((ids >= 0) & (ids < len(options)), chosen, message)


@implements(np.real)
def real(val: Any) -> Any:
    return val


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these arrays, dtypes and Python numbers promote to."""

    def type_in(each: Any) -> Any:
        if is_number(each):
            return BOOL if kind_of(each) is bool else kind_of(each)
        return each.dtype if isinstance(each, Array | np.ndarray | np.generic) else np.dtype(each)

    return _dtypes.promoted([type_in(each) for each in arrays_and_dtypes])


@implements(np.can_cast)
def can_cast(from_: Any, to: Any, casting: str = "safe") -> bool:
    """Whether one dtype, or an array's, can be cast to another under NumPy's rule."""
    return _dtypes.can_cast(result_type(from_), np.dtype(to), casting)
