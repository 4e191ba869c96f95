"""The calls by which generated code gets threads and scratch memory.

They go through a table of functions. A loader fills in the one of native/runtime/runtime.cpp, and a
library that is opened without dlhub keeps the one of standalone.c.
"""

from collections.abc import Sequence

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


def forwarders(table: str, functions: Sequence[tuple[str, str, str, str]]) -> str:
    """LLVM IR that defines `dlhub.<name>` for each function of a table, which a loader fills in."""
    return f"@{table} = linkonce global ptr null\n" + "".join(
        _forwarder(table, index, *row) for index, row in enumerate(functions)
    )


def _forwarder(table: str, index: int, name: str, result: str, parameters: str, first: str) -> str:
    keep, value = ("", "") if result == "void" else ("%result = ", "%result")
    return f"""
define {result} @dlhub.{name}({parameters}) {{
  %table = load ptr, ptr @{table}
  %entry = getelementptr ptr, ptr %table, i32 {index}
  %function = load ptr, ptr %entry
  {keep}call {result} %function({first}{parameters})
  ret {result} {value}
}}"""


LLVM_IR = f"@{LAUNCHER_SYMBOL} = external global ptr\n{forwarders(TABLE_SYMBOL, _FUNCTIONS)}\n"


def plan(iterations: Expr, nanoseconds: Expr) -> Expr:
    """How many chunks to cut a loop into. The next parallel loop must be the one over them."""
    return call("int64", "plan", iterations, nanoseconds)


def allocate(buffer: Buffer, size: Expr) -> Expr:
    """`size` bytes for `buffer`, or null. It is a float64, so that it can't overflow."""
    return call(tirx.buffer_data_pointer_type(buffer), "allocate", size)


def release(buffer: Buffer) -> Stmt:
    return tirx.Evaluate(call("void", "release", tirx.buffer_data(buffer)))


def held() -> Expr:
    """How many allocations this thread has not released."""
    return call("int64", "held")


def unwind(count: Expr) -> Stmt:
    """Release the newest allocations, until `count` are held."""
    return tirx.Evaluate(call("void", "unwind", count))


def call(result: str | ir.Type, name: str, *arguments: Expr) -> Expr:
    """A call of one of the `forwarders`."""
    return ir.Call("tirx.call_extern", [ir.StringImm(f"dlhub.{name}"), *arguments], ret_ty=result)
