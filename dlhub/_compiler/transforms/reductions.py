"""Reductions over nothing. TVM sets the first value in the first iteration, so it sets none."""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.analysis.polynomials import Poly
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import conjuncts, constant, substituted, uses
from dlhub._compiler.tir.nodes import (
    find,
    is_buffer,
    is_reduced,
)
from dlhub._compiler.tir.rewrites import refusal, with_block_parts, with_statements
from dlhub._compiler.transforms.identities import is_search


def with_starts_first(
    function: tirx.PrimFunc, wanted: Callable[[Expr], bool] = lambda length: True
) -> tirx.PrimFunc:
    """`function` with each reduction's first value set before its loops, so that it may be empty.

    That is done where one of the reduction's lengths is `wanted`, and its loops are plainly nested.
    A search is left alone: it has no answer for no terms.
    """
    varying = {loop.loop_var for loop in find(function.body, tirx.For)}
    varying |= {axis.var for block in find(function.body, s_tir.SBlock) for axis in block.iter_vars}

    def visit(outermost: Stmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        loops = [outermost]
        while isinstance(inner := loops[-1].body, tirx.For):
            loops.append(inner)
        if not isinstance(inner, s_tir.SBlockRealize) or inner.block.init is None:
            return mutator.default_mutate(outermost)
        lengths = [axis.dom.extent for axis in inner.block.iter_vars if is_reduced(axis)]
        is_wanted = any(map(wanted, lengths)) and not is_search(inner.block)
        return (_started_first(loops, inner, varying) if is_wanted else None) or outermost

    return tvm_ffi.structural_mutate(function, [(tirx.For, visit), (ir.Var, lambda var, _: var)])


def with_irregular_starts_first(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The same for those whose lengths no check of the sizes could keep from being 0."""
    sizes = {variable for variable in find(function.params, ir.Var) if not is_buffer(variable)}

    def is_irregular(length: Expr) -> bool:
        number = constant(length)
        return not sizes.issuperset(find(length, ir.Var)) if number is None else number < 1

    return with_starts_first(function, is_irregular)


def _started_first(loops: list[Stmt], realize: Stmt, varying: set[Expr]) -> Stmt | None:
    block = realize.block
    bindings = list(zip(block.iter_vars, realize.iter_values, strict=True))
    reducing = varying.intersection(find([v for axis, v in bindings if is_reduced(axis)], ir.Var))
    spatial = {axis.var: value for axis, value in bindings if not is_reduced(axis)}
    over_terms = [loop for loop in loops if loop.loop_var in reducing]
    # A loop that is fused from both kinds is as empty for the first values as for the rest.
    if not reducing or len(over_terms) < len(reducing) or uses(list(spatial.values()), *reducing):
        return None
    if block.match_buffers or block.alloc_buffers or any(x.thread_binding for x in loops):
        return None
    start = substituted(block.init, spatial)
    parts = conjuncts(realize.predicate)
    if guards := [part for part in parts if not uses(part, *reducing) and constant(part) != 1]:
        start = tirx.IfThenElse(tirx.all(*guards), start, None)
    first = next(i for i, loop in enumerate(loops) if loop.loop_var in reducing)
    nest = s_tir.SBlockRealize(
        realize.iter_values, realize.predicate, with_block_parts(block, init=None)
    )
    for position, loop in reversed(list(enumerate(loops))):
        nest = _around(nest, loop, loop.loop_var)
        if position > first and loop.loop_var not in reducing:
            own = ir.Var(loop.loop_var.name, loop.loop_var.ty)
            start = _around(substituted(start, {loop.loop_var: own}), loop, own)
        if position == first:
            if uses(start, *reducing, *(axis.var for axis in block.iter_vars)):
                return None
            nest = tirx.stmt_seq(start, nest)
    return nest


def _around(body: Stmt, loop: Stmt, variable: Expr) -> Stmt:
    bounds = (loop.min, loop.extent, loop.kind)
    return tirx.For(variable, *bounds, body, annotations=loop.annotations, step=loop.step)


def required_lengths(effects: Effects) -> dict[Poly, Expr]:
    """The lengths that must not be 0. One that would empty every result too may be."""
    written = [effects.shapes[p] for p in effects.written]
    lengths = {effects.size(length): length for length in effects.reduced}
    return {size: lengths[size] for size in lengths if any(size not in s for s in written)}


def refusing_empty(name: str, function: tirx.PrimFunc, length: Expr) -> tirx.PrimFunc:
    message = (
        f"{name}: it reduces over {length} elements, which must be at least 1, got none. "
        "Pass larger arguments"
    )
    return with_statements(function, lambda rest: [refusal(length > 0, message), *rest])
