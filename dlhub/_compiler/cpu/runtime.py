"""The calls by which generated code gets threads and scratch memory.

They go through a table of functions. A loader fills in the one of native/runtime/runtime.cpp, and a
library that is opened without dlhub keeps the one of standalone.c.
"""

from tvm import tirx

from dlhub._compiler.host.tables import call, forwarders
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._kernels.runtime import LAUNCHER_SYMBOL, TABLE_SYMBOL

# In the table's order: the name, result and parameters, and the arguments that are passed on.
_FUNCTIONS = [
    ("plan", "i64", "i64 %n, double %time", f"ptr @{LAUNCHER_SYMBOL}, "),
    ("allocate", "ptr", "double %bytes", ""),
    ("release", "void", "ptr %memory", ""),
    ("held", "i64", "", ""),
    ("unwind", "void", "i64 %count", ""),
]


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
