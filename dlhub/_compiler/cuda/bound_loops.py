"""What a function does outside and around the loops that are bound to GPU threads."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.cuda.rules.launching import only_if
from dlhub._compiler.tir.aliases import IrNode, Stmt
from dlhub._compiler.tir.expressions import constant
from dlhub._compiler.tir.nodes import (
    find,
    operation,
    thread_of,
)
from dlhub._compiler.tir.rewrites import with_statements


def without_empty_launches(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM launches one block in place of none, and it would run over an empty array."""

    def unless_never(loop: Stmt) -> Stmt:
        return tirx.Evaluate(0) if is_launched(loop) and constant(loop.extent) == 0 else loop

    function = function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, unless_never)))
    return with_statements(function, lambda nests: [_unless_empty(function, n) for n in nests])


def touches_buffers_on_host(function: tirx.PrimFunc) -> bool:
    touched = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        is_entry = isinstance(node, tirx.AttrStmt) and node.attr_key == "tirx.device_entry"
        if is_entry or is_launched(node) or operation(node) == "address_of":
            return tvm_ffi.WalkResult.SKIP
        if isinstance(node, tirx.BufferStore | ir.TensorLoad):
            buffer = node.buffer if isinstance(node, tirx.BufferStore) else node.source
            touched.append(buffer.ty.storage_scope)
        return tvm_ffi.WalkResult.ADVANCE

    kinds = (tirx.For, tirx.AttrStmt, tirx.BufferStore, ir.TensorLoad, ir.Call)
    tvm_ffi.structural_walk(function.body, (kinds, visit), order="pre")
    return any(scope != "local" for scope in touched)


def is_launched(node: IrNode) -> bool:
    return thread_of(node).startswith(("blockIdx", "threadIdx"))


def _unless_empty(function: tirx.PrimFunc, nest: Stmt) -> Stmt:
    launches = [node for node in find(nest, tirx.For, tirx.AttrStmt) if is_launched(node)]
    extents = [node.extent if isinstance(node, tirx.For) else node.value for node in launches]
    known = set(find(function.params, ir.Var))
    checks = [
        extent > 0
        for extent in extents
        if not isinstance(extent, tirx.IntImm) and known.issuperset(find(extent, ir.Var))
    ]
    if not checks or not is_launched(nest):
        return nest
    return only_if(tirx.all(*checks), nest)
