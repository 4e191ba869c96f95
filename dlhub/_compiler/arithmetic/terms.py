"""Building expressions that have any number of lanes, with each operand computed once."""

from collections.abc import Callable

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import element_of, lanes_of, with_element
from dlhub._compiler.tir.nodes import dtype_of


def filled(dtype: str, number: float) -> Expr:
    """A constant in every lane."""
    lanes, constant = lanes_of(dtype), tirx.const(number, element_of(dtype))
    return constant if lanes == 1 else tirx.Broadcast(constant, lanes)


def like(value: Expr, number: float) -> Expr:
    return filled(dtype_of(value), number)


def number_of(value: Expr) -> float | None:
    """What every lane holds, if that is a constant."""
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else None


def converted(value: Expr, element: str) -> Expr:
    """The device's own cast of each lane."""
    dtype = with_element(dtype_of(value), element)
    return value if dtype == dtype_of(value) else tirx.Cast(dtype, value)


def reinterpreted(value: Expr, element: str) -> Expr:
    """The same bits as another type."""
    return ir.Call("tirx.reinterpret", [value], ret_ty=with_element(dtype_of(value), element))


def let(body: Callable[[Expr], Expr], value: Expr) -> Expr:
    """`body` of a variable that holds `value`."""
    name = ir.Var("value", value.ty)
    return tirx.Let(name, value, body(name))
