"""Where a kernel's own buffers live: small ones on the stack, and the rest in scratch memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._base.ffi import OUT_OF_MEMORY
from dlhub._compiler.analysis.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.analysis.nodes import dtype_of, find
from dlhub._compiler.codegen import runtime

_MAX_STACK_BUFFER, _MAX_STACK = 32 << 10, 256 << 10
_LINE = 64
_ON_STACK = "disable_lower_builtin"  # TVM leaves an allocation with this annotation to LLVM
ON_HEAP = "dlhub.on_heap"  # an allocation with this annotation stays off the stack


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


def wrap(module: tvm.IRModule, name: ir.GlobalVar, around: Callable[[Expr], list[Stmt]]) -> None:
    """Make a packed function's body a function of its own, which the statements `around` call.

    An assertion or a failed call returns at once, past every release. They can clean up after it.
    """
    function, inner = module[name], ir.GlobalVar(f"{name.name_hint}.body")
    module[inner] = function.without_attr("global_symbol").without_attr("tirx.is_entry_func")
    parameters = [ir.Var(parameter.name, parameter.ty) for parameter in function.params]
    body = tirx.stmt_seq(*around(ir.Call(inner, parameters, ret_ty="int32")))
    module[name] = tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)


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
        size = math.prod(counts) * _item_size(buffer)
        room = max(_LINE, min(_MAX_STACK_BUFFER, _MAX_STACK - self._stack))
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


@dataclass(frozen=True)
class Heap:
    """Where the function `name` gets the memory of the allocations that the heap `takes`."""

    name: str
    takes: Callable[[tirx.AllocBuffer], bool]
    allocate: Callable[[Buffer, Expr], Expr]  # that many bytes, or null
    release: Callable[[Buffer], Stmt]

    def placed(self, body: Stmt) -> Stmt:
        return tvm_ffi.structural_map(body, (tirx.SeqStmt, self._with_lifetimes))

    def _is_taken(self, statement: Stmt) -> bool:
        return isinstance(statement, tirx.AllocBuffer) and self.takes(statement)

    def _with_lifetimes(self, sequence: tirx.SeqStmt) -> Stmt:
        """Each buffer has its memory from just before its first use until just after its last."""
        statements = tirx.stmt_list(sequence)
        if not any(map(self._is_taken, statements)):
            return sequence
        buffers = [node.buffer for node in statements if self._is_taken(node)]
        statements = [node for node in statements if not self._is_taken(node)]
        mentioned = [set(find(node, ir.Var)) for node in statements]
        steps = [[node] for node in statements]
        for buffer in buffers:
            names, uses = {buffer}, []
            for position, node in enumerate(statements):
                if not names.isdisjoint(mentioned[position]):
                    uses.append(position)
                    names.update(_defined_by(node) if _may_point(node) else ())
            if uses:
                steps[uses[0]][:0] = self._allocating(buffer)
                steps[uses[-1]].append(self.release(buffer))
        return tirx.stmt_seq(*(node for step in steps for node in step))

    def _allocating(self, buffer: Buffer) -> list[Stmt]:
        count = math.prod(map(_as_float, buffer.ty.shape), start=tirx.const(1, "float64"))
        subject = f"{self.name}: its intermediate array {buffer.name}"
        return [
            tirx.DeclBuffer(buffer, data=self.allocate(buffer, count * _item_size(buffer))),
            tirx.AssertStmt(
                tirx.Not(tirx.isnullptr(tirx.buffer_data(buffer))),
                ir.StringImm(OUT_OF_MEMORY),
                [ir.StringImm(f"{subject} does not fit in memory. Pass smaller arrays")],
            ),
        ]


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


def _may_point(statement: Stmt) -> bool:
    """Whether it names something that can refer to another buffer's memory."""
    if isinstance(statement, tirx.Bind):
        return not dtype_of(statement.var).startswith("float")
    return isinstance(statement, tirx.DeclBuffer)


def _defined_by(statement: Stmt) -> list[IrNode]:
    return [statement.var if isinstance(statement, tirx.Bind) else statement.buffer]


def _item_size(buffer: Buffer) -> int:
    dtype = tvm_ffi.dtype(dtype_of(buffer))
    return int(-(-dtype.bits // 8) * dtype.lanes)


def _as_float(size: Expr) -> Expr:
    """Its value as if nothing overflowed, which is exact for any size that memory can hold."""
    if isinstance(size, tirx.Add | tirx.Sub | tirx.Mul | tirx.Min | tirx.Max):
        return type(size)(_as_float(size.a), _as_float(size.b))
    return size.astype("float64")
