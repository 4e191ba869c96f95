"""Puts the statements of one PrimFunc into another, which is made from te tensors.

While the caller is traced, a call is a te operation that holds only a marker. So the passes that
give te its meaning leave the callee alone. Then the callee's statements take the marker's place, as
outermost ones, where they are fused and differentiated as the caller's own are.

    dlhub.call(0, x, y, n)    ->    for i in range(n):
                                        y[i] = x[i] * 2
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from dlhub._compiler.arithmetic.sealing import unsealed
from dlhub._compiler.ir.stores import Resolver
from dlhub._compiler.ops.loops import assign, for_each
from dlhub._compiler.ops.shapes import Shape, Tensor, is_tensor
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, constant, simplified, substituted, wide
from dlhub._compiler.tir.nodes import dtype_of, extern_name, find, is_buffer, is_integer
from dlhub._compiler.tir.rewrites import in_root_block, with_block_parts

_MARKER = "dlhub.call"


class Written(NamedTuple):
    """An array that the callee writes."""

    shape: Shape
    dtype: str
    start: Tensor | Expr | None  # what it holds first. None if the callee fills it


class Site(NamedTuple):
    """A call in the caller's PrimFunc."""

    number: int
    arguments: list[Expr]  # a value for each of `variables_of` the callee
    starts: list[Buffer]  # for each argument, the buffer that it is first copied from, or itself


def variables_of(function: tirx.PrimFunc) -> list[Expr]:
    """Its parameters, and then the variables that their shapes and layouts define."""
    kinds = [each.ty for each in function.params if is_buffer(each)]
    given = find([[kind.shape, kind.strides, kind.elem_offset] for kind in kinds], ir.Var)
    return list(dict.fromkeys([*function.params, *given]))


def marked(name: str, number: int, values: Sequence[Tensor | Written | Expr]) -> list[Tensor]:
    """A tensor for each `Written` among `values`, which are for `variables_of` the callee."""
    written = [each for each in values if isinstance(each, Written)]
    read: list[Tensor] = [
        each for each in (*values, *(each.start for each in written)) if is_tensor(each)
    ]
    inputs = {(x.op, x.value_index): x for x in read}
    buffers = {key: _buffer(x.shape, str(x.dtype), x.op.name) for key, x in inputs.items()}
    outputs = [_buffer(each.shape, each.dtype, name) for each in written]

    def lowered(value: Tensor | Expr) -> Expr:
        return buffers[value.op, value.value_index] if is_tensor(value) else value

    starts = [
        copied(output, lowered(each.start))
        for output, each in zip(outputs, written, strict=True)
        if each.start is not None
    ]
    remaining = iter(outputs)
    arguments = [next(remaining) if isinstance(v, Written) else lowered(v) for v in values]
    call = ir.Call("tirx.call_extern", [ir.StringImm(_MARKER), number, *arguments], ret_ty="int32")
    made = te.extern(
        [list(each.ty.shape) for each in outputs],
        list(inputs.values()),
        lambda *_: tirx.stmt_seq(*starts, tirx.Evaluate(call)),
        name=name,
        in_buffers=list(buffers.values()),
        out_buffers=outputs,
    )
    return [made] if is_tensor(made) else list(made)


def copied(target: Buffer, source: Buffer | Expr) -> Stmt:
    """The loops that fill `target` from a buffer of its shape, or with one value."""

    def store(*i: Expr) -> Stmt:
        value = tirx.BufferLoad(source, list(i)) if is_buffer(source) else source
        return assign(target, i, value.astype(dtype_of(target)))

    return for_each(target.ty.shape, store)


def site_in(statement: Stmt) -> Site | None:
    """The call that one of the caller's outermost statements makes, if any."""
    if not isinstance(statement, s_tir.SBlockRealize):
        return None
    *starts, last = tirx.stmt_list(statement.block.body)
    if not isinstance(last, tirx.Evaluate) or extern_name(last.value) != _MARKER:
        return None
    _, number, *arguments = last.value.args
    stores = find(starts, tirx.BufferStore)
    sources = {s.buffer: s.value.source for s in stores if isinstance(s.value, ir.TensorLoad)}
    return Site(
        int(number), arguments, [sources.get(x, x) if is_buffer(x) else x for x in arguments]
    )


def inlined(function: tirx.PrimFunc, callees: Sequence[tirx.PrimFunc]) -> tirx.PrimFunc:
    """`function` with the statements of `callees[number]` in place of each marker."""
    statements, scratch = outermost_of(function.body)
    done: list[Stmt] = []
    for statement in statements:
        if (site := site_in(statement)) is None:
            done.append(statement)
            continue
        callee = s_tir.renew_defs(unsealed(callees[site.number]))
        values = dict(zip(variables_of(callee), site.arguments, strict=True))
        own, buffers = outermost_of(_applied(callee.body, values))
        done += [*tirx.stmt_list(statement.block.body)[:-1], *_without_idle_checks(own)]
        scratch += buffers
    return function.with_body(in_one_block(done, scratch))


def outermost_of(body: Stmt) -> tuple[list[Stmt], list[Buffer]]:
    """The statements in and before the root block, and the buffers that it allocates."""
    *checks, root = tirx.stmt_list(body)
    if not isinstance(root, s_tir.SBlockRealize) or root.block.name_hint != "root":
        return [*checks, root], []
    return [*checks, *tirx.stmt_list(root.block.body)], list(root.block.alloc_buffers)


def in_one_block(statements: Sequence[Stmt], scratch: Sequence[Buffer]) -> Stmt:
    """The reverse of `outermost_of`. The checks go first, where a refusal leaves nothing undone."""
    checks = [
        s for s in statements if isinstance(s, tirx.AssertStmt) and not find(s, ir.TensorLoad)
    ]
    rest = tirx.stmt_seq(*(each for each in statements if each not in set(checks)))
    root = in_root_block(tirx.Evaluate(0))
    block = with_block_parts(root.block, body=rest, alloc_buffers=list(scratch))
    return tirx.stmt_seq(*checks, s_tir.SBlockRealize([], True, block))


def _applied(body: Stmt, values: Mapping[Expr, Expr]) -> Stmt:
    """The buffers go first, since one is another variable once a size in its type has changed."""
    body = substituted(body, {old: new for old, new in values.items() if is_buffer(old)})
    narrow = {
        old: new for old, new in values.items() if dtype_of(old) == "int32" and not is_buffer(old)
    }
    # Each was cast from an int64 that is checked to fit. Vectors and views keep their own types.
    if narrow and not find(body, tirx.Ramp, tirx.DeclBuffer, s_tir.MatchBufferRegion):
        sizes = {
            old: wide(new.value if isinstance(new, tirx.Cast) else new)
            for old, new in narrow.items()
        }
        body = _with_wide_indices(body, Resolver(sizes))
    return substituted(body, {old: new for old, new in values.items() if not is_buffer(old)})


def _with_wide_indices(body: Stmt, names: Resolver) -> Stmt:
    """With its loops and indices in int64. No analysis sees that a size is itself after a cast."""
    allocated = [x for block in find(body, s_tir.SBlock) for x in block.alloc_buffers]
    allocated += [node.buffer for node in find(body, tirx.AllocBuffer)]
    resized = {
        x: tirx.decl_buffer(
            [*map(names.index, x.ty.shape)], dtype_of(x), x.name, scope=x.ty.storage_scope
        )
        for x in allocated
        if find(x.ty.shape, ir.Var) and not x.ty.strides
    }

    def renamed(variable: Expr) -> Expr:
        return names.values.setdefault(variable, ir.Var(variable.name, INDEX))

    def loop(node: Stmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        head = renamed(node.loop_var), names.index(node.min), names.index(node.extent), node.kind
        step = None if node.step is None else names.index(node.step)
        return tirx.For(*head, mutator.mutate(node.body), annotations=node.annotations, step=step)

    def block(node: Stmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        axes = [
            tirx.IterVar(
                ir.Range.from_min_extent(names.index(x.dom.min), names.index(x.dom.extent)),
                renamed(x.var),
                x.iter_type,
            )
            for x in node.block.iter_vars
        ]
        inner = mutator.mutate(with_block_parts(node.block, iter_vars=[]))
        values, predicate = [*map(names.index, node.iter_values)], names.resolved(node.predicate)
        return s_tir.SBlockRealize(values, predicate, with_block_parts(inner, iter_vars=axes))

    def store(node: Stmt, _: object) -> Stmt:
        indices = [names.index(x) if is_integer(x) else names.resolved(x) for x in node.indices]
        return assign(node.buffer, indices, names.resolved(node.value))

    def value(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
        if is_buffer(node) or not ir.is_prim_expr(node):
            return node if is_buffer(node) else mutator.default_mutate(node)
        return names.resolved(node)

    changes = [
        (tirx.For, loop),
        (s_tir.SBlockRealize, block),
        (tirx.BufferStore, store),
        (ir.Expr, value),
    ]
    return tvm_ffi.structural_mutate(substituted(body, resized), changes)


def _without_idle_checks(statements: Sequence[Stmt]) -> Iterator[Stmt]:
    for each in statements:
        if not isinstance(each, tirx.AssertStmt) or constant(simplified(each.condition)) != 1:
            yield each


def _buffer(shape: Shape, dtype: str, name: str) -> Buffer:
    return tirx.decl_buffer(list(shape), dtype, name, layout=None)
