"""Lets host code ask, in each call, whether the caller's framework is set to be deterministic.

dlhub/_cuda/determinism.py holds the answer. Where dlhub isn't the loader, it is taken to be yes.
"""

from tvm import tirx

from dlhub._compiler.host.tables import call
from dlhub._compiler.tir.aliases import Expr
from dlhub._cuda.determinism import SYMBOL

LLVM_IR = f"""
@{SYMBOL} = linkonce global ptr null
define i32 @dlhub.is_deterministic() {{
  %setting = load ptr, ptr @{SYMBOL}
  %is_unknown = icmp eq ptr %setting, null
  br i1 %is_unknown, label %yes, label %known
known:
  %always = load i8, ptr %setting
  %is_fixed = icmp ne i8 %always, 0
  br i1 %is_fixed, label %yes, label %varies
varies:
  %at_getter = getelementptr ptr, ptr %setting, i32 1
  %getter = load atomic ptr, ptr %at_getter acquire, align 8
  %has_getter = icmp ne ptr %getter, null
  br i1 %has_getter, label %ask, label %no
ask:
  %at_owner = getelementptr ptr, ptr %setting, i32 2
  %owner = load ptr, ptr %at_owner
  %answer = call i8 %getter(ptr %owner)
  %widened = zext i8 %answer to i32
  ret i32 %widened
yes:
  ret i32 1
no:
  ret i32 0
}}"""


def is_required() -> Expr:
    """The question. Another thread may change the answer, so a choice must ask only once."""
    return tirx.NE(call("int32", "is_deterministic"), tirx.const(0, "int32"))
