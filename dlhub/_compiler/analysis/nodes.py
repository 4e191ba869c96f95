"""Small questions about TIR nodes."""

import collections

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.aliases import IrNode

_HARMLESS = (tirx.CallEffectKind.ExprAnnotation.value, tirx.CallEffectKind.Pure.value)


def find(root: IrNode, *kinds: type) -> list[IrNode]:
    """The nodes of those kinds under `root`, innermost first."""
    found: list[IrNode] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found


def structural_key(root: IrNode) -> tvm_ffi.StructuralKey:
    """A dictionary key that is equal for expressions of the same form and variables."""
    return tvm_ffi.StructuralKey(root)  # type: ignore[call-arg]  # its stub is wrong


def buffers_in(root: IrNode) -> list[IrNode]:
    return [var for var in dict.fromkeys(find(root, ir.Var)) if is_buffer(var)]


def is_buffer(node: IrNode) -> bool:
    return bool(tirx.buffer.is_buffer_var(node))


def is_reduced(axis: IrNode) -> bool:
    return bool(axis.iter_type == tirx.IterVar.CommReduce)


def operation(node: IrNode) -> str:
    """The name of the built-in that `node` calls, without its namespace; else nothing."""
    is_builtin = isinstance(node, ir.Call) and isinstance(node.op, ir.Op)
    return str(node.op.name).rpartition(".")[2] if is_builtin else ""


def dtype_of(node: IrNode) -> str:
    """The dtype of a buffer's elements or of a plain value; else nothing."""
    kind = node.ty.dtype if is_buffer(node) else node.ty
    return str(kind.dtype) if isinstance(kind, ir.PrimType) else ""


def thread_of(node: IrNode) -> str:
    """The GPU axis that a loop or a launch runs along; else nothing."""
    if isinstance(node, tirx.For) and node.thread_binding is not None:
        return str(node.thread_binding.thread_tag)
    if isinstance(node, tirx.AttrStmt) and node.attr_key in ("thread_extent", "virtual_thread"):
        return str(node.node.thread_tag)
    return ""


def is_gpu_scheduled(function: tirx.PrimFunc) -> bool:
    nests = find(function.body, tirx.For, tirx.AttrStmt)
    return any(map(thread_of, nests)) or bool(find(function.body, tirx.stmt.ScopeIdDefStmt))


def is_pure(root: IrNode) -> bool:
    """Whether evaluating it a second time does no harm."""
    return all(
        isinstance(call.op, ir.Op) and call.op.get_attr("TCallEffectKind") in _HARMLESS
        for call in find(root, ir.Call)
    )


def assigned_once(body: IrNode) -> set[IrNode]:
    """TVMScript makes `j = i + 1` a buffer of one element. These are the ones that never change."""
    stores = collections.Counter(store.buffer for store in find(body, tirx.BufferStore))
    exposing = ("address_of", "buffer_data")
    exposed = buffers_in([call for call in find(body, ir.Call) if operation(call) in exposing])
    exposed += buffers_in(find(body, s_tir.MatchBufferRegion, tirx.TilePrimitiveCall))
    return {
        buffer
        for buffer in (node.buffer for node in find(body, tirx.AllocBuffer))
        if stores[buffer] == 1
        and buffer.ty.storage_scope == "local"
        and all(isinstance(size, tirx.IntImm) and size.value == 1 for size in buffer.ty.shape)
    } - set(exposed)
