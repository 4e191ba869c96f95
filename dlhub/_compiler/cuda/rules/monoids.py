"""`Monoid`: a way to combine terms whose result doesn't depend on how they are bracketed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import ir, tirx

from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, index, uses
from dlhub._compiler.tir.nodes import dtype_of

State: TypeAlias = Sequence[Expr]
"""What some terms come to: one total, or several values such as a maximum and its place."""

_MANTISSA, _BIAS = 52, 1023  # of a float64
_FAR = 2**60  # an exponent that no product reaches


@dataclass(frozen=True)
class Monoid:
    """`combine` takes the state of some terms, and then that of those that follow them."""

    identity: State
    combine: Callable[[State, State], State]
    of_term: Callable[..., State] = lambda *term: term
    total: Callable[[State], Expr] = lambda state: state[0]

    @staticmethod
    def of(combiner: Combiner, identity: Expr) -> "Monoid":
        return Monoid([identity], lambda a, b: [combiner.combine(a[0], b[0])])

    def buffers(self, make: Callable[[str], Buffer] | None = None) -> "States":
        """Room for states: a buffer that `make` gives for each dtype, or else a thread's own."""
        make = make or (lambda dtype: local_buffer("total", dtype, 1))
        return States([make(dtype_of(each)) for each in self.identity])


@dataclass(frozen=True)
class States:
    """A buffer for each value of a state."""

    buffers: Sequence[Buffer]

    @property
    def allocations(self) -> list[Stmt]:
        return [*map(tirx.AllocBuffer, self.buffers)]

    def at(self, *place: Expr) -> State:
        return [tirx.BufferLoad(buffer, list(place or [index(0)])) for buffer in self.buffers]

    def set(self, state: State, *place: Expr) -> Stmt:
        """All its values are computed before any is stored."""
        is_tangled = any(uses(list(state[i + 1 :]), each) for i, each in enumerate(self.buffers))
        names = [ir.Var("next", value.ty) for value in state] if is_tangled else []
        pairs = zip(self.buffers, names or state, strict=True)
        stores = [tirx.BufferStore(buffer, x, list(place or [index(0)])) for buffer, x in pairs]
        return tirx.stmt_seq(*map(tirx.Bind, names, state), *stores)


def scaled_product() -> Monoid:
    """A float64 product of terms that aren't subnormal, which ends as it would in their order.

    The product of a stretch may overflow where the running one doesn't, so its exponent is kept
    apart. And a running product that has become 0 or infinite stays so. The last two values say
    when the stretch does that: if the exponent before it is below the one, or above the other.
    """

    def of_term(term: Expr) -> State:
        mantissa, exponent = _taken_apart(term)
        return [mantissa, exponent, -_BIAS - _MANTISSA - 2 - exponent, _BIAS - exponent]

    def combine(a: State, b: State) -> State:
        mantissa, carried = _taken_apart(tirx.Mul(a[0], b[0]))
        low = tirx.max(tirx.min(b[2] - a[1], a[3] + 1), a[2])
        high = tirx.min(tirx.max(b[3] - a[1], a[2] - 1), a[3])
        ends = [tirx.Select(_is_normal(a[0]), *each) for each in ((low, a[2]), (high, a[3]))]
        return [mantissa, a[1] + b[1] + carried, *ends]

    def total(state: State) -> Expr:
        mantissa, exponent, low, high = state
        bounded = tirx.max(tirx.min(exponent, 2 * _BIAS), 2 - 2 * _BIAS)
        exact = tirx.Mul(tirx.Mul(mantissa, _power(bounded >> 1)), _power((bounded + 1) >> 1))
        stuck = tirx.Select(low > 0, _float(0.0), _float(float("inf")))
        return tirx.Select(tirx.Or(low > 0, high < 0), tirx.Mul(mantissa, stuck), exact)

    return Monoid([_float(1.0), index(0), index(-_FAR), index(_FAR)], combine, of_term, total)


def _taken_apart(value: Expr) -> tuple[Expr, Expr]:
    """A mantissa from 1 up to 2, and an exponent. A zero, an infinity or a NaN stays whole."""
    exponent = tirx.Select(_is_normal(value), _biased_exponent(value) - _BIAS, index(0))
    return tirx.Mul(value, _power(-exponent)), exponent


def _is_normal(value: Expr) -> Expr:
    return tirx.And(_biased_exponent(value) > 0, _biased_exponent(value) <= 2 * _BIAS)


def _biased_exponent(value: Expr) -> Expr:
    return tirx.reinterpret(INDEX, value) >> _MANTISSA & index(2 * _BIAS + 1)


def _power(exponent: Expr) -> Expr:
    return tirx.reinterpret("float64", (exponent + _BIAS) << _MANTISSA)


def _float(value: float) -> Expr:
    return tirx.const(value, "float64")
