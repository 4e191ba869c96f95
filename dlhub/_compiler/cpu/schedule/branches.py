"""Takes both sides of a conditional where neither can go wrong, so that a vector needs no mask."""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.ir.stages import Stage
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.expressions import are_equal, constant, loads_in, may_trap, same
from dlhub._compiler.tir.nodes import operation


def speculated(stage: Stage) -> Stage:
    """`stage` with a `Select` for each conditional whose sides read only what surely exists."""
    extents = {axis.var: axis.extent for axis in (*stage.axes, *stage.reduced)}

    def is_inside(position: Expr, size: Expr) -> bool:
        if (fixed := constant(position)) is not None:
            return 0 <= fixed < (constant(size) or 0)
        return position in extents and are_equal(extents[position], size.astype("int64"))

    def selected(value: Expr) -> Expr:
        certain = [node for node in outermost_reads(value) if isinstance(node, ir.TensorLoad)]
        certain += [x for call in _conditionals(value) for x in outermost_reads(call.args[0])]

        def exists(load: Expr) -> bool:
            pairs = zip(load.indices, load.source.ty.shape, strict=True)
            return all(is_inside(*pair) for pair in pairs) or any(same(load, x) for x in certain)

        def select(call: Expr) -> Expr:
            if operation(call) != "if_then_else":
                return call
            sides = list(call.args[1:])
            is_safe = all(map(exists, loads_in(sides))) and not may_trap(sides)
            return tirx.Select(*call.args) if is_safe else call

        return tvm_ffi.structural_map(value, (ir.Call, select))

    return stage.with_values(selected)


def outermost_reads(value: IrNode) -> list[Expr]:
    """The loads and conditionals in `value` that are inside no other."""
    found = []

    def visit(node: Expr) -> tvm_ffi.WalkResult:
        if isinstance(node, ir.Call) and operation(node) != "if_then_else":
            return tvm_ffi.WalkResult.ADVANCE
        found.append(node)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(value, ((ir.TensorLoad, ir.Call), visit), order="pre")
    return found


def _conditionals(value: Expr) -> list[Expr]:
    return [node for node in outermost_reads(value) if isinstance(node, ir.Call)]
