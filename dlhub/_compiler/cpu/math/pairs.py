"""The sum of two products of int16s, each pair of which is packed in an int32.

LLVM knows the form, and makes one instruction of it on x86.
"""

from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import register
from dlhub._compiler.tir.aliases import Expr

PAIR_DOT = "pair_dot"
_OPERATOR = register(f"dlhub.{PAIR_DOT}")


def packed(first: Expr, second: Expr) -> Expr:
    """Two int32s whose values fit in int16s."""
    return (first & tirx.const(0xFFFF, "int32")) | (second << tirx.const(16, "int32"))


def pair_dot(a: Expr, b: Expr) -> Expr:
    return ir.Call(_OPERATOR, [a, b], ret_ty=a.ty)


def definition(lanes: int) -> tuple[str, str]:
    """The function's symbol, and its LLVM IR."""
    symbol, result = f"dlhub.{PAIR_DOT}.{lanes}", "i32" if lanes == 1 else f"<{lanes} x i32>"
    halves, wide = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    even, odd = (
        f"<{lanes} x i32> <{', '.join(f'i32 {2 * lane + half}' for lane in range(lanes))}>"
        for half in (0, 1)
    )
    text = f"""
define {result} @{symbol}({result} %a, {result} %b) {{
  %a.halves = bitcast {result} %a to {halves}
  %b.halves = bitcast {result} %b to {halves}
  %a.wide = sext {halves} %a.halves to {wide}
  %b.wide = sext {halves} %b.halves to {wide}
  %products = mul {wide} %a.wide, %b.wide
  %even = shufflevector {wide} %products, {wide} poison, {even}
  %odd = shufflevector {wide} %products, {wide} poison, {odd}
  %sums = add <{lanes} x i32> %even, %odd
  %result = bitcast <{lanes} x i32> %sums to {result}
  ret {result} %result
}}"""
    return symbol, text
