"""Lets the guards of checks/guards.py report to the host, through native/device/faults.h.

    within(ids[i], n, "an index must be ...")

becomes, with the first line on the host,

    word = fault_word(device, 2817, "an index must be ...")
    within(ids[i], n, 2817, word)
"""

import zlib

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from dlhub._compiler.cuda import runtime
from dlhub._compiler.host.tables import call
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.nodes import extern_name
from dlhub._compiler.tir.rewrites import starting_with
from dlhub._compiler.transforms.checks.guards import WITHIN

_SOURCE = f"""
__forceinline__ __device__ bool {WITHIN}(long long value, long long length, int number,
                                         long long word) {{
  if (value >= 0 && value < length) return true;
  const long long most = 0x7fffffff, shown = value > most ? most : value < ~most ? ~most : value;
  *(volatile unsigned long long*)word = (unsigned long long)number << 32 | (unsigned)shown;
  return false;
}}
"""
# A search that has left its array would go on for ever if each load then gave 0.
_OR_EXIT = f"{WITHIN}_or_exit"
_SOURCE_OR_EXIT = _SOURCE.replace(WITHIN, _OR_EXIT).replace(
    "return false", 'asm("exit;"); return false'
)
# For a guard in the host's own arithmetic, such as the size of a grid.
LLVM_IR = f"""
define linkonce_odr i1 @{WITHIN}(i64 %value, i64 %length, i32 %number, i64 %word) {{
  %holds = icmp ult i64 %value, %length
  br i1 %holds, label %done, label %report
report:
  %low = trunc i64 %value to i32
  %half = insertelement <2 x i32> poison, i32 %low, i32 0
  %whole = insertelement <2 x i32> %half, i32 %number, i32 1
  %address = inttoptr i64 %word to ptr
  store volatile <2 x i32> %whole, ptr %address, align 8
  br label %done
done:
  ret i1 %holds
}}
"""


def with_fault_word(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A scheduled function, whose guards have numbers for their messages and a place to report."""
    word, messages = ir.Var("fault_word", "int64"), {}

    def numbered(guard: ir.Call) -> Expr:
        if extern_name(guard) != WITHIN:
            return guard
        _, value, length, message = guard.args
        number = tirx.const(zlib.crc32(message.value.encode()) >> 1 | 1, "int32")
        messages[message.value] = call("int64", "fault_word", runtime.device(), number, message)
        return tirx.call_pure_extern("bool", WITHIN, value, length, number, word)

    function = function.with_body(tvm_ffi.structural_map(function.body, (ir.Call, numbered)))
    if not messages:
        return function
    first, *others = messages.values()
    fail = tirx.Evaluate(tirx.tvm_throw_last_error())
    checks = [tirx.IfThenElse(each == 0, fail, None) for each in (word, *others)]
    return starting_with([tirx.Bind(word, first), *checks], function)


def with_guards_defined(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Device code that TVM has finished with, and that brings its guards' source."""

    def defined(root: IrNode, name: str, source: str) -> IrNode:
        def changed(guard: ir.Call) -> Expr:
            if extern_name(guard) != WITHIN:
                return guard
            return cuda_func_call(name, *guard.args[1:], source_code=source, return_type="bool")

        return tvm_ffi.structural_map(root, (ir.Call, changed))

    in_loops = (tirx.While, lambda loop: defined(loop, _OR_EXIT, _SOURCE_OR_EXIT))
    return defined(tvm_ffi.structural_map(kernel, in_loops), WITHIN, _SOURCE)
