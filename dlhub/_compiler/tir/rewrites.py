"""Small changes to a PrimFunc's form, which keep its results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from dlhub._base.ffi import REFUSAL
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import substituted
from dlhub._compiler.tir.nodes import buffers_in, dtype_of
from dlhub._signatures.signature import Strides

Pass: TypeAlias = Any
"""A function from a module to a module."""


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


def with_scalar_types(function: tirx.PrimFunc, dtypes: Mapping[int, str]) -> tirx.PrimFunc:
    """`function` taking the scalars at some positions in other types, and casting them itself."""
    parameters, casts = list(function.params), {}
    for position, dtype in dtypes.items():
        old = parameters[position]
        parameters[position] = ir.Var(old.name, dtype)
        casts[old] = tirx.Cast(dtype_of(old), parameters[position])
    body = substituted(function.body, casts)
    return tirx.PrimFunc(parameters, body, function.ret_type, function.attrs) if casts else function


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
    body = tirx.stmt_seq(*change(tirx.stmt_list(root.block.body)))
    block = with_block_parts(root.block, body=body)
    return function.with_body(s_tir.SBlockRealize(root.iter_values, root.predicate, block))


def in_root_block(body: Stmt) -> Stmt:
    """A function's body as Relax's passes expect it."""
    if isinstance(body, s_tir.SBlockRealize):
        return body
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))


def with_block_parts(block: IrNode, **parts: IrNode) -> IrNode:
    """`block` with others for some of its fields, such as `body` and `init`."""
    names = "iter_vars reads writes name_hint body init alloc_buffers match_buffers annotations"
    return s_tir.SBlock(*(parts.get(name, getattr(block, name)) for name in names.split()))


def unrolled(loop: Stmt) -> Stmt:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)


def without_vector_loops(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def changed(loop: Stmt) -> Stmt:
        return unrolled(loop) if loop.kind == tirx.ForKind.VECTORIZED else loop

    return tvm_ffi.structural_map(function, (tirx.For, changed))


def importing(function: tirx.PrimFunc, llvm_ir: str) -> tirx.PrimFunc:
    """LLVM inlines what any function of the module calls of `llvm_ir`, and drops the rest."""
    text = ir.StringImm(llvm_ir)
    return function.with_body(tirx.AttrStmt(0, "pragma_import_llvm", text, function.body))


def through(function: tirx.PrimFunc, passes: Sequence[Pass]) -> tirx.PrimFunc:
    """`function` after some of TVM's passes."""
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


def with_operators(
    module: tvm.IRModule, change: Callable[[relax.BlockBuilder, ir.Call], Expr]
) -> tvm.IRModule:
    """A module with `change` applied to each call in its Relax functions."""

    @relax.expr_functor.mutator
    class Mutator(relax.PyExprMutator):
        def visit_call_(self, call: ir.Call) -> Expr:
            return change(self.builder_, self.visit_expr_post_order(call))

    mutator = Mutator(module)
    for variable, function in module.functions_items():
        if isinstance(function, relax.Function):
            mutator.builder_.update_func(variable, mutator.visit_expr(function))
    return mutator.builder_.get()


def on_each(change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> Pass:
    """A pass that changes each function of a module."""

    def apply(module: tvm.IRModule) -> tvm.IRModule:
        changed = {name: change(function) for name, function in module.functions_items()}
        return tvm.IRModule(changed, attrs=module.attrs)

    return apply
