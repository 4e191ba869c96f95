"""Where a kernel's own buffers live: small ones on the stack, and the rest in scratch memory."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.cpu import runtime
from dlhub._compiler.host.heap import ON_HEAP, Heap, item_size, wrap
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.nodes import find

_MAX_STACK_BUFFER, _MAX_STACK = 32 << 10, 256 << 10
_LINE = 64
_REGISTERS = 2 << 10  # what may be a tile of them stays off the heap, however full the stack is
_ON_STACK = "disable_lower_builtin"  # TVM leaves an allocation with this annotation to LLVM


def with_memory_placed(module: tvm.IRModule) -> tvm.IRModule:
    """For a CPU's functions that have their packed interface already."""
    for name, function in module.functions_items():
        stack = _Stack()
        body = tvm_ffi.structural_map(function.body, (tirx.AllocBuffer, stack.taking_if_small))
        if stack.has_declined:
            heap = Heap(name.name_hint, _is_on_heap, runtime.allocate, runtime.release)
            body = heap.placed(tvm_ffi.structural_map(body, (tirx.For, _after_its_allocations)))
        module[name] = function.with_body(body)
        if stack.has_declined and "global_symbol" in function.attrs:
            wrap(module, name, _releasing_after)
    return module


def _releasing_after(body: Expr) -> list[Stmt]:
    held, status = ir.Var("held", "int64"), ir.Var("status", "int32")
    return [
        tirx.Bind(held, runtime.held()),
        tirx.Bind(status, body),
        runtime.unwind(held),
        tirx.IfThenElse(status != 0, tirx.Evaluate(tirx.tvm_throw_last_error()), None),
    ]


class _Stack:
    """One function's stack, which takes small buffers until it is full."""

    def __init__(self) -> None:
        self._stack, self.has_declined = 0, False

    def taking_if_small(self, allocation: tirx.AllocBuffer) -> Stmt:
        buffer = allocation.buffer
        counts = [s.value if isinstance(s, tirx.IntImm) else math.inf for s in buffer.ty.shape]
        size = math.prod(counts) * item_size(buffer)
        room = max(_REGISTERS, min(_MAX_STACK_BUFFER, _MAX_STACK - self._stack))
        if not 0 < size <= room or ON_HEAP in allocation.annotations:
            self.has_declined = True
            return allocation
        self._stack += int(size)
        annotations = {**allocation.annotations, _ON_STACK: tirx.const(1, "int32")}
        if size < _LINE or allocation.annotations:
            return tirx.AllocBuffer(buffer, annotations)
        # TVM aligns the stack to 16 bytes at most, but LLVM aligns a vector to its size.
        lines = tirx.decl_buffer([-(-size // _LINE)], f"uint8x{_LINE}", f"{buffer.name}_lines")
        return tirx.stmt_seq(
            tirx.AllocBuffer(lines, annotations),
            tirx.DeclBuffer(buffer, data=tirx.buffer_data(lines)),
        )


def _after_its_allocations(loop: tirx.For) -> Stmt:
    """A serial loop allocates once, if the size is the same for every iteration."""
    allocations = list(filter(_is_on_heap, find(loop.body, tirx.AllocBuffer)))
    loops = find(loop, tirx.For) if allocations else []
    if not loops or any(inner.kind == tirx.ForKind.PARALLEL for inner in loops):
        return loop
    varying = {inner.loop_var for inner in loops} | {n.var for n in find(loop.body, tirx.Bind)}
    steady = [
        node
        for node in allocations
        if varying.isdisjoint(find(node.buffer.ty.shape, ir.Var))
        and not find(node.buffer.ty.shape, ir.TensorLoad)
    ]
    moved = {node.buffer for node in steady}

    def left(node: tirx.AllocBuffer) -> Any:
        return tirx.Evaluate(0) if node.buffer in moved else node

    return tirx.stmt_seq(*steady, tvm_ffi.structural_map(loop, (tirx.AllocBuffer, left)))


def _is_on_heap(allocation: tirx.AllocBuffer) -> bool:
    return _ON_STACK not in allocation.annotations
