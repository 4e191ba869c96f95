"""The calls by which host code launches kernels, gets scratch memory and lets them report faults.

They go through the table of native/device/table.h. dlhub's loader fills in its own, and a library
that is opened without dlhub keeps the one that it was linked with.
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.host.heap import Heap
from dlhub._compiler.host.tables import call, forwarders
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.nodes import dtype_of, extern_name, find, operation
from dlhub._kernels.runtime import DEVICE_TABLE_SYMBOL

SET_DEVICE = "__tvm_set_device"
LLVM_IR = forwarders(
    DEVICE_TABLE_SYMBOL,
    [
        ("launch", "i32", "ptr %kernel, ptr %words, i32 %count", ""),
        ("open_arena", "i32", "", ""),
        ("place_arena", "i32", "i32 %status", ""),
        ("close_arena", "void", "", ""),
        ("take", "ptr", "i32 %device, double %bytes", ""),
        ("give_back", "void", "ptr %buffer", ""),
        ("fault_word", "i64", "i32 %device, i32 %number, ptr %format", ""),
    ],
)


def device() -> Expr:
    """Stands for the index of the arguments' device, until `with_device` knows it."""
    return call("int32", "device")


def with_device(host: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a function that has its packed interface already."""
    setters = [each for each in find(host.body, ir.Call) if packed_name(each) == SET_DEVICE]

    def replaced(each: ir.Call) -> Expr:
        return setters[0].args[2] if extern_name(each) == "dlhub.device" else each

    return host.with_body(tvm_ffi.structural_map(host.body, (ir.Call, replaced)))


def packed_name(node: Expr) -> str:
    """The name of the kernel or the packed function that `node` calls; else nothing."""
    is_packed = operation(node) in ("tvm_call_packed", "call_ffi_kernel")
    return str(node.args[0].value) if is_packed else ""


def with_buffers_in_arena(name: str, host: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each of its global buffers gets a part of the call's scratch memory for its lifetime."""

    def take(buffer: Buffer, size: Expr) -> Expr:
        return call(tirx.buffer_data_pointer_type(buffer), "take", device(), size)

    def give_back(buffer: Buffer) -> Stmt:
        return tirx.Evaluate(call("void", "give_back", tirx.buffer_data(buffer)))

    heap = Heap(name, lambda node: node.buffer.ty.storage_scope == "global", take, give_back)
    return host.with_body(heap.placed(host.body))


def in_arena(body: Expr) -> list[Stmt]:
    """Calls a function that takes scratch memory: once more before, if no caller has measured."""
    first, status = ir.Var("measured", "int32"), ir.Var("status", "int32")
    is_outermost, zero = call("int32", "open_arena") != 0, tirx.const(0, dtype_of(body))
    return [
        tirx.Bind(first, tirx.if_then_else(is_outermost, call("int32", "place_arena", body), zero)),
        tirx.Bind(status, tirx.if_then_else(first == 0, body, first)),
        tirx.Evaluate(call("void", "close_arena")),
        tirx.IfThenElse(status != 0, tirx.Evaluate(tirx.tvm_throw_last_error()), None),
    ]
