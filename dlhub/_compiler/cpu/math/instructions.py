"""A CPU's exact arithmetic, as small functions in LLVM's IR, which LLVM inlines.

TVM's code generator tells LLVM that integers never overflow, and lets it fuse any multiply with any
add. It also has no way for a function to return a value.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.terms import number_of
from dlhub._compiler.cpu.math.llvm_ir import Function, Value
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import bits_of, element_of, lanes_of
from dlhub._compiler.tir.nodes import children, dtype_of, is_float, operation

_ELEMENTS = {"float32": "float", "float64": "double", "bool": "i1"}
# For floats, for signed integers and for unsigned ones.
_CODES = {
    tirx.Add: ("fadd", "add", "add"),
    tirx.Sub: ("fsub", "sub", "sub"),
    tirx.Mul: ("fmul", "mul", "mul"),
    tirx.Div: ("fdiv", "sdiv", "udiv"),
    tirx.Mod: ("frem", "srem", "urem"),
    tirx.LShift: ("", "shl", "shl"),
    tirx.RShift: ("", "ashr", "lshr"),
    tirx.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    tirx.NE: ("fcmp une", "icmp ne", "icmp ne"),
    tirx.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    tirx.GT: ("fcmp ogt", "icmp sgt", "icmp ugt"),
    tirx.GE: ("fcmp oge", "icmp sge", "icmp uge"),
    **dict.fromkeys((tirx.And, tirx.BitwiseAnd), ("", "and", "and")),
    **dict.fromkeys((tirx.Or, tirx.BitwiseOr), ("", "or", "or")),
    tirx.BitwiseXor: ("", "xor", "xor"),
}


class CpuInstructions:
    """The `Instructions` that one module uses, and the `texts` in LLVM's IR that define them."""

    native: Collection[str] = ("float16",)

    def __init__(self, texts: set[str]) -> None:
        self._texts = texts
        self._binaries: dict[tuple[Any, str], Callable[..., Expr]] = {}

    def unfused(self, kind: Any, a: Expr, b: Expr) -> Expr:
        # LLVM turns some divisions into multiplications.
        return self._binary(kind, a, b) if kind in (tirx.Mul, tirx.Div) else kind(a, b)

    def function(self, name: str, parameters: Sequence[Expr], body: Expr) -> Callable[..., Expr]:
        function, symbol = Function(lanes_of(dtype_of(body)), has_fma=False), f"dlhub.{name}"
        values = {x: Value(function, _element(x), f"%p{i}") for i, x in enumerate(parameters)}
        inputs = list(values.values())
        result = _emitted(body, function, values)
        self._texts.update([function.definition(symbol, inputs, result), *function.declarations])
        return lambda *operands: tirx.call_pure_extern(dtype_of(body), symbol, *operands)

    def add_functions(self, module: tvm.IRModule) -> None:
        """They are among the texts."""

    def with_own_divisions(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """A lowered function, in which no loop that divides by a variable is vectorized by LLVM."""

        def changed(node: Expr) -> Expr:
            return self._binary(type(node), node.a, node.b) if _may_trap(node) else node

        return tvm_ffi.structural_map(function, ((tirx.Div, tirx.Mod), changed))

    def _binary(self, kind: Any, a: Expr, b: Expr) -> Expr:
        if (key := (kind, dtype_of(a))) not in self._binaries:
            pair = [ir.Var(name, a.ty) for name in "ab"]
            self._binaries[key] = self.function(f"{kind.__name__}_{key[1]}", pair, kind(*pair))
        return self._binaries[key](a, b)


def _element(node: Expr) -> str:
    """LLVM's type for one lane. A narrow float is its bits."""
    return _ELEMENTS.get(element_of(dtype_of(node)), f"i{bits_of(dtype_of(node))}")


def _emitted(node: Expr, function: Function, values: dict[Expr, Value]) -> Value:
    if isinstance(node, ir.Var):
        return values[node]
    if (number := number_of(node)) is not None:
        return Value(function, _element(node), "").like(number)
    if isinstance(node, tirx.Let):
        values[node.var] = _emitted(node.value, function, values)
        return _emitted(node.body, function, values)
    first, *others = (_emitted(operand, function, values) for operand in children(node))
    if isinstance(node, tirx.Select):
        return first.select(*others)
    if isinstance(node, tirx.Cast) or operation(node) == "reinterpret":
        is_same = first.element == _element(node)
        return first if is_same else first.converted(_conversion(node), _element(node))
    if operation(node) == "fabs":
        return abs(first)
    code = _CODES[type(node)][0 if is_float(node.a) else 1 + _is_unsigned(node.a)]
    result = function.emit(_element(node), f"{code} {first}, {others[0].name}")
    if _may_trap(node):
        # LLVM 22 may vectorize a division under a condition as if every lane's were the first's.
        return result.hidden()
    return result.unfused() if code in ("fmul", "fdiv") else result


def _may_trap(node: Expr) -> bool:
    """Whether it divides one integer by a variable."""
    is_division = isinstance(node, tirx.Div | tirx.Mod) and not is_float(node)
    return is_division and lanes_of(dtype_of(node)) == 1 and number_of(node.b) is None


def _conversion(node: Expr) -> str:
    if not isinstance(node, tirx.Cast):
        return "bitcast"
    widens = bits_of(dtype_of(node)) > bits_of(dtype_of(node.value))
    match is_float(node.value), is_float(node):
        case True, True:
            return "fpext" if widens else "fptrunc"
        case True, False:
            return "fptoui" if _is_unsigned(node) else "fptosi"
        case False, True:
            return "uitofp" if _is_unsigned(node.value) else "sitofp"
    return ("zext" if _is_unsigned(node.value) else "sext") if widens else "trunc"


def _is_unsigned(node: Expr) -> bool:
    return dtype_of(node).startswith("u")
