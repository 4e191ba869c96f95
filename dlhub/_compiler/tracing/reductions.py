"""Refuses the te reductions that TVM would silently take for others."""

from collections.abc import Collection, Iterator, Sequence

import tvm_ffi
from tvm import ir, te, tirx

from dlhub._base.errors import ArgumentError
from dlhub._compiler.arithmetic.building import steps_of
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.expressions import constant, same
from dlhub._compiler.tir.nodes import dtype_of, find, is_element, operation


def check_reductions(
    name: str, results: Sequence[IrNode], symbols: Collection[Expr], unequal: Collection[Expr]
) -> None:
    """Of the function's `symbols`, the `unequal` sizes differ from each other and from 1."""
    for step in steps_of(results):
        if not isinstance(step, te.ComputeOp):
            continue
        if not isinstance(body := step.body[0], te.Reduce):
            _check_axes(name, step, symbols)
            continue
        has_start = body.init and not same(body.init, body.combiner.identity_element)
        if has_start or constant(body.condition) != 1:
            raise ArgumentError(
                f"{name}: TVM ignores where= and init= in a reduction, got one in {step.name}. "
                "Reduce over te.if_then_else(condition, value, 0), and add a first value afterwards"
            )
        if any(isinstance(x, tirx.Add) and dtype_of(x) == "bool" for x in body.combiner.result):
            raise ArgumentError(
                f"{name}: a sum must be of numbers, got one of bools in {step.name}. "
                "Count them with astype('int32'), or with topi.sum"
            )
        for axis in body.axis if unequal else ():
            _check_lengths(name, axis, list(_elements(body.source)), set(unequal))


def _check_axes(name: str, step: IrNode, symbols: Collection[Expr]) -> None:
    """A compute that isn't a reduction has only its own axes to index by."""
    bound = {
        *symbols,
        *(axis.var for axis in step.axis),
        *(x.var for x in find(step.body, tirx.Let)),
    }
    indices = [list(call.args)[1:] for call in find(step.body, ir.Call) if is_element(call)]
    for variable in (each for each in find(indices, ir.Var) if each not in bound):
        raise ArgumentError(
            f"{name}: {step.name} indexes by {variable.name}, which is none of its axes, and "
            "doesn't reduce over it. Make its value te.sum(..., axis) or another reduction"
        )


def _check_lengths(name: str, axis: IrNode, elements: list[Expr], unequal: set[Expr]) -> None:
    """A product over `a`'s columns would take only the first rows of a longer `b`."""
    along = [
        (tensor, position, tensor.shape[position])
        for tensor, *indices in (element.args for element in elements)
        for position, index in enumerate(indices)
        if index.same_as(axis.var)
    ]
    along = [each for each in along if each[2] in unequal or constant(each[2]) == 1]
    whole = [each for each in along if same(each[2], axis.dom.extent)]
    others = [each for each in along if not same(each[2], axis.dom.extent)]
    if whole and others and constant(axis.dom.min) == 0:
        first, second = (f"axis {p} of {tensor.name}" for tensor, p, _ in (whole[0], others[0]))
        raise ArgumentError(
            f"{name}: it reduces along {first} and {second} together, so they must be equally "
            "long, got two different lengths. Pass arrays that fit; or, if it is meant to read "
            "only a part of one, give the kernel a signature that names both sizes"
        )


def _elements(terms: Sequence[Expr]) -> Iterator[Expr]:
    """The elements that are read under no condition."""
    found = []

    def visit(call: Expr) -> tvm_ffi.WalkResult:
        found.append(call)
        is_choice = isinstance(call, tirx.Select) or operation(call) == "if_then_else"
        return tvm_ffi.WalkResult.SKIP if is_choice else tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(terms, ((ir.Call, tirx.Select), visit), order="pre")
    return filter(is_element, found)
