"""The calls by which generated code gets threads and scratch memory.

They go through a table of functions. A loader fills in the one of native/runtime/runtime.cpp, and a
library that is opened without dlhub keeps the one of standalone.c.
"""

from tvm import ir, tirx

from dlhub._compiler.analysis.aliases import Buffer, Expr, Stmt
from dlhub.kernels._runtime import LAUNCHER_SYMBOL, TABLE_SYMBOL

# In the table's order: the name, result and parameters, and the arguments that are passed on.
_FUNCTIONS = [
    ("plan", "i64", "i64 %n, double %time", f"ptr @{LAUNCHER_SYMBOL}, "),
    ("allocate", "ptr", "double %bytes", ""),
    ("release", "void", "ptr %memory", ""),
    ("held", "i64", "", ""),
    ("unwind", "void", "i64 %count", ""),
]


def _forwarder(index: int, name: str, result: str, parameters: str, first: str) -> str:
    keep, value = ("", "") if result == "void" else ("%result = ", "%result")
    return f"""
define {result} @dlhub.{name}({parameters}) {{
  %table = load ptr, ptr @{TABLE_SYMBOL}
  %entry = getelementptr ptr, ptr %table, i32 {index}
  %function = load ptr, ptr %entry
  {keep}call {result} %function({first}{parameters})
  ret {result} {value}
}}"""


LLVM_IR = f"""
@{TABLE_SYMBOL} = linkonce global ptr null
@{LAUNCHER_SYMBOL} = external global ptr
{"".join(_forwarder(index, *row) for index, row in enumerate(_FUNCTIONS))}
"""


def plan(iterations: Expr, nanoseconds: Expr) -> Expr:
    """How many chunks to cut a loop into. The next parallel loop must be the one over them."""
    return _call("int64", "plan", iterations, nanoseconds)


def allocate(buffer: Buffer, size: Expr) -> Expr:
    """`size` bytes for `buffer`, or null. It is a float64, so that it can't overflow."""
    return _call(tirx.buffer_data_pointer_type(buffer), "allocate", size)


def release(buffer: Buffer) -> Stmt:
    return tirx.Evaluate(_call("void", "release", tirx.buffer_data(buffer)))


def held() -> Expr:
    """How many allocations this thread has not released."""
    return _call("int64", "held")


def unwind(count: Expr) -> Stmt:
    """Release the newest allocations, until `count` are held."""
    return tirx.Evaluate(_call("void", "unwind", count))


def _call(result: str | ir.Type, name: str, *arguments: Expr) -> Expr:
    return ir.Call("tirx.call_extern", [ir.StringImm(f"dlhub.{name}"), *arguments], ret_ty=result)
