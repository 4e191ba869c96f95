"""A function's blocks as plain loops, and whether its author has scheduled them."""

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import IrNode
from dlhub._compiler.tir.expressions import folded
from dlhub._compiler.tir.nodes import buffers_in, find

_TO_PLAIN_LOOPS = tvm.transform.Sequential(
    [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)


def without_blocks(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return _TO_PLAIN_LOOPS(tvm.IRModule({"main": function}))["main"]


def as_plain_loops(function: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """`function` without blocks. None if it has a schedule, or two names for the same memory."""
    if has_schedule(function.body):
        return None
    plain = without_blocks(function)
    return None if has_views(plain) else plain.with_body(folded(plain.body))


def has_views(plain: tirx.PrimFunc) -> bool:
    """Whether a function without blocks has a buffer that is another's memory."""
    owners = {*plain.params, *(node.buffer for node in find(plain.body, tirx.AllocBuffer))}
    return not owners.issuperset(buffers_in(plain.body))


def has_schedule(body: IrNode) -> bool:
    """Whether a loop in it is split, fused, annotated or anything but serial."""
    marks = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        if isinstance(node, tirx.For):
            marks.append(node.kind != tirx.ForKind.SERIAL or bool(node.annotations))
        elif not node.iter_values and not node.same_as(body):
            return tvm_ffi.WalkResult.SKIP  # an extern operator's loops are its own affair
        else:
            marks.extend(not isinstance(value, ir.Var | tirx.IntImm) for value in node.iter_values)
        return tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(body, ((tirx.For, s_tir.SBlockRealize), visit), order="pre")
    return any(marks)
