"""Changes to a PrimFunc that let it take more arrays, with the same results."""

from collections.abc import Callable, Mapping, Sequence

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._base.ffi import REFUSAL
from dlhub._compiler.analysis.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.analysis.nodes import buffers_in, dtype_of
from dlhub.kernels._signature import Strides


def element_size(buffer: Buffer) -> int:
    """The alignment that one element has in any array."""
    dtype = tvm_ffi.dtype(dtype_of(buffer))
    size = max(dtype.bits * dtype.lanes // 8, 1)
    return int(size & -size)


def redeclared(
    function: tirx.PrimFunc, views: set[IrNode], align: int, strides: Mapping[int, Strides]
) -> tirx.PrimFunc:
    """`function` with its parameters, and the `views` of them, on `align` bytes or one element."""
    layouts = {function.params[position]: layout for position, layout in strides.items()}
    replacements = {
        buffer: _redeclared(buffer, align, layouts.get(buffer))
        for buffer in buffers_in(function)
        if buffer in views
    }
    return tvm_ffi.structural_map(function, (ir.Var, lambda var: replacements.get(var, var)))


def _redeclared(buffer: Buffer, align: int, layout: Strides | None) -> Buffer:
    old = buffer.ty
    shape, strides = list(old.shape), list(old.strides)
    if layout:
        shape = [tirx.const(s.value, "int64") if isinstance(s, tirx.IntImm) else s for s in shape]
        # TVM binds a stride only if it has the widest type among the sizes from its axis on.
        types = [max(map(dtype_of, shape[axis:])) for axis in range(len(shape))]
        strides = [ir.Var(f"{buffer.name}_stride{axis}", type_) for axis, type_ in enumerate(types)]
        if layout is Strides.PITCHED:
            strides[-1] = tirx.const(1, types[-1])
    return tirx.decl_buffer(
        shape,
        old.dtype,
        buffer.name,
        strides=strides,
        elem_offset=old.elem_offset,
        scope=old.storage_scope,
        data_alignment=align or element_size(buffer),
        offset_factor=old.offset_factor,
        layout=None if layout else old.layout,
    )


def refusal(condition: Expr, message: str) -> Stmt:
    """A statement that raises an ArgumentError unless `condition` holds."""
    # The constructor's first two parameters are named the wrong way round.
    return tirx.AssertStmt(condition, ir.StringImm(REFUSAL), [ir.StringImm(message)])


def starting_with(checks: Sequence[Stmt], function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The checks go outside the root block, so that a refusal leaves nothing allocated."""
    return function.with_body(tirx.stmt_seq(*checks, function.body)) if checks else function


def with_statements(
    function: tirx.PrimFunc, change: Callable[[list[IrNode]], list[IrNode]]
) -> tirx.PrimFunc:
    """Change the outermost statements, inside the root block if there is one."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.block.name_hint != "root":
        return function.with_body(tirx.stmt_seq(*change(tirx.stmt_list(root))))
    old = root.block
    body = tirx.stmt_seq(*change(tirx.stmt_list(old.body)))
    block = s_tir.SBlock(
        *(old.iter_vars, old.reads, old.writes, old.name_hint, body, old.init),
        *(old.alloc_buffers, old.match_buffers, old.annotations),
    )
    return function.with_body(s_tir.SBlockRealize(root.iter_values, root.predicate, block))


def without_vector_loops(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def unrolled(loop: tirx.For) -> Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return tvm_ffi.structural_map(function, (tirx.For, unrolled))
