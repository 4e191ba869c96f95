"""One function in a version for each level of CPU, of which the oldest leads to the others.

The library chooses by itself, so any loader gets the fast code. standalone.c finds the level.
"""

from tvm import tirx

from dlhub._compiler.host.callers import IS_CALLER
from dlhub._compiler.tir.aliases import Stmt

SYMBOL = "__dlhub_level"
LLVM_IR = f"""
@{SYMBOL} = external global i32
define i32 @dlhub.level() {{
  %level = load i32, ptr @{SYMBOL}
  ret i32 %level
}}
"""


def as_version(function: tirx.PrimFunc, level: int, count: int) -> tirx.PrimFunc:
    """A lowered function, as the version for `level` among `count`."""
    if not (symbol := function.attrs.get("global_symbol")) or IS_CALLER in function.attrs:
        return function
    if level:
        return function.with_attr("global_symbol", _symbol(symbol, level))
    found = tirx.call_extern("int32", "dlhub.level")
    jumps = [
        tirx.IfThenElse(found == newer, _jump(_symbol(symbol, newer), function), None)
        for newer in range(1, count)
    ]
    return function.with_body(tirx.stmt_seq(*jumps, function.body)) if jumps else function


def _symbol(symbol: str, level: int) -> str:
    return f"{SYMBOL}{level}{symbol}"


def _jump(symbol: str, function: tirx.PrimFunc) -> Stmt:
    failed = tirx.call_extern("int32", symbol, *function.params) != 0
    return tirx.stmt_seq(
        tirx.IfThenElse(failed, tirx.Evaluate(tirx.tvm_throw_last_error()), None),
        tirx.Return(tirx.const(0, "int32")),
    )
