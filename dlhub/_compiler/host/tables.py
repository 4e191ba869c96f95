"""Calls from generated code into dlhub, through a table of functions that a loader fills in."""

from collections.abc import Sequence

from tvm import ir

from dlhub._compiler.tir.aliases import Expr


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


def call(result: str | ir.Type, name: str, *arguments: Expr) -> Expr:
    """A call of one of the `forwarders`."""
    return ir.Call("tirx.call_extern", [ir.StringImm(f"dlhub.{name}"), *arguments], ret_ty=result)
