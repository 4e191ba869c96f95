"""Gives each thread its own copy of a local buffer that is allocated outside its launch.

    start = alloc_local(1)                    with launch_thread("threadIdx.x") as t:
    with launch_thread("threadIdx.x") as t:       start = alloc_local(1)
        start[0] = 2 * t                 ->       start[0] = 2 * t

TVM would pass the launch one buffer, for which its threads would race. Its own scan has such
buffers.
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.cuda.bound_loops import is_launched
from dlhub._compiler.tir.aliases import IrNode, Stmt
from dlhub._compiler.tir.nodes import find, variables_in


def with_locals_in_launches(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A local buffer that the host itself uses stays where it is."""
    launches = _launches(function.body)
    on_device = set(find(launches, tirx.AllocBuffer))
    moved = [
        allocation
        for allocation in find(function.body, tirx.AllocBuffer)
        if allocation.buffer.ty.storage_scope == "local" and allocation not in on_device
    ]
    if not (moved and launches):
        return function

    def kept(statement: Stmt) -> Stmt:
        return tirx.Evaluate(0) if is_launched(statement) or statement in moved else statement

    kinds = (tirx.For, tirx.AttrStmt, tirx.AllocBuffer)
    on_host = variables_in(tvm_ffi.structural_map(function.body, (kinds, kept)))
    moved = [allocation for allocation in moved if allocation.buffer not in on_host]

    def changed(node: Stmt) -> Stmt:
        if node in moved:
            return tirx.Evaluate(0)
        if node not in launches:
            return node
        used = variables_in(node)
        own = [each for each in moved if each.buffer in used]
        fresh = {each.buffer: ir.Var(each.buffer.name, each.buffer.ty) for each in own}
        body = tvm_ffi.structural_map(
            tirx.stmt_seq(*own, node.body), (ir.Var, lambda var: fresh.get(var, var))
        )
        if isinstance(node, tirx.AttrStmt):
            return tirx.AttrStmt(node.node, node.attr_key, node.value, body)
        loop = node.loop_var, node.min, node.extent, node.kind
        return tirx.For(*loop, body, node.thread_binding, node.annotations)

    return function.with_body(tvm_ffi.structural_map(function.body, (kinds, changed)))


def _launches(body: Stmt) -> list[Stmt]:
    """The outermost statement of each."""
    found = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        if not is_launched(node):
            return tvm_ffi.WalkResult.ADVANCE
        found.append(node)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(body, ((tirx.For, tirx.AttrStmt), visit), order="pre")
    return found
