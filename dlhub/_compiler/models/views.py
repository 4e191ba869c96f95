"""Makes one step of each chain of reshapes, transposes and slices, where strides can describe it.

Before:  q = transpose(reshape(select(transpose(qkv), 0)))      three kernels, each a copy
After:   q[b, h, t, d] = flat(qkv)[t * 192 * batch + b * 192 + h * 16 + d]

The new kernel divides no index, even with symbolic sizes, so a product can read through it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import tvm
from tvm import ir, relax, te, tirx

from dlhub._compiler.analysis.linear import coefficients
from dlhub._compiler.analysis.polynomials import Poly, poly, polynomial, symbol
from dlhub._compiler.analysis.ranges import proves
from dlhub._compiler.ir.stages import extents_of
from dlhub._compiler.models.fusing import AS_VIEW, lone_map
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import loads_in, substituted
from dlhub._compiler.tir.nodes import is_buffer, operation
from dlhub._compiler.tir.rewrites import with_operators


class _Run(NamedTuple):
    """So many elements, each a `stride` from the last."""

    length: Poly
    stride: Poly


@dataclass(frozen=True)
class _View:
    """Where a tensor's elements lie in `source`. A reshape may put several runs in one axis."""

    source: Expr
    offset: Poly
    axes: list[list[_Run]]  # each one's runs, outermost first. An axis of length 1 has none
    steps: int = 0  # the operators that led to it

    @property
    def strides(self) -> list[Poly] | None:
        """None unless every axis has one."""
        if any(len(runs) > 1 for runs in self.axes):
            return None
        return [runs[0].stride if runs else poly(0) for runs in self.axes]


def with_views_composed(module: tvm.IRModule) -> tvm.IRModule:
    """The kernels that this leaves unused are dropped later, as dead code."""
    views: dict[Expr, _View] = {}  # by the call that gives each

    def composed(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
        is_kernel = operation(call) == "call_tir"
        if not is_kernel and operation(call) not in ("reshape", "permute_dims"):
            return call
        x, *others = (call.args[1].fields or [None]) if is_kernel else call.args
        if not isinstance(x, ir.Var) or _shape(x) is None or (shape := _shape(call)) is None:
            return call
        known = views.get(builder.lookup_binding(x))
        # A variable of a dataflow block can't be used outside it.
        view = known if known and isinstance(x, relax.DataflowVar) else _whole(x)
        if is_kernel:
            found = _through(view, module[call.args[0]], [x, *others, call])
        elif operation(call) == "reshape":
            found = _reshaped(view, shape)
        else:
            order = call.attrs.axes or reversed(range(len(shape)))
            found = replace(view, axes=[view.axes[int(axis)] for axis in order])
        if found is None:
            return call
        if view.steps and found.strides is not None:
            call = builder.normalize(_gathered(builder, found, shape))
        views[call] = replace(found, steps=view.steps + 1)
        return call

    return with_operators(module, composed)


def _shape(value: Expr) -> list[Expr] | None:
    """A tensor's lengths, if they are known and none is 0."""
    if not isinstance(value.ty, relax.TensorType) or not isinstance(
        value.ty.shape, relax.ShapeExpr
    ):
        return None
    shape = list(value.ty.shape.values)
    return shape if all(map(polynomial, shape)) else None


def _whole(x: Expr) -> _View:
    lengths = [polynomial(length) for length in x.ty.shape.values]
    runs = [_Run(n, math.prod(lengths[at + 1 :], start=poly(1))) for at, n in enumerate(lengths)]
    return _View(x, poly(0), [[] if run.length == 1 else [run] for run in runs])


def _joined(view: _View) -> list[_Run]:
    """Its runs in order, with any that carries on from the next made one with it."""
    joined: list[_Run] = []
    for run in (run for runs in view.axes for run in runs):
        is_onward = joined and joined[-1].stride == run.length * run.stride
        joined.append(_Run(joined.pop().length * run.length, run.stride) if is_onward else run)
    return joined


def _reshaped(view: _View, shape: Sequence[Expr]) -> _View | None:
    """Each axis takes its runs from the end. None if one would end partway through a run."""
    left, axes = _joined(view), list[list[_Run]]()
    for length in map(polynomial, reversed(shape)):
        axes.insert(0, runs := list[_Run]())
        while length != 1:
            if not left:
                return None
            run = left.pop()
            if (rest := _quotient(length, run.length)) is not None:
                runs.insert(0, run)
                length = rest
            elif (rest := _quotient(run.length, length)) is not None:
                runs.insert(0, _Run(length, run.stride))
                left.append(_Run(rest, run.stride * length))
                length = poly(1)
            else:
                return None
    return None if left else replace(view, axes=axes)


def _quotient(whole: Poly, part: Poly) -> Poly | None:
    found, rest = whole.divide(part)
    return None if rest else found


def _through(view: _View, kernel: tirx.PrimFunc, arguments: Sequence[Expr]) -> _View | None:
    """The result of a kernel that only picks elements, at equal steps and inside its operand."""
    stage, strides = lone_map(kernel), view.strides
    if stage is None or strides is None or len(arguments) != len(kernel.params):
        return None
    load, loops = stage.value, extents_of(stage.axes)
    if not isinstance(load, ir.TensorLoad) or not load.source.same_as(kernel.params[0]):
        return None
    pairs = list(zip(load.indices, load.source.ty.shape, strict=True))
    if loads_in(load.indices) or not all(proves(tirx.all(i >= 0, i < n), loops) for i, n in pairs):
        return None
    sizes: dict[Expr, Expr] = {}
    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if is_buffer(parameter):
            sizes |= dict(zip(parameter.ty.shape, _shape(argument) or (), strict=False))
        elif isinstance(argument.ty, ir.PrimType):
            sizes[parameter] = argument
        else:
            return None
    places = [
        polynomial(substituted(i, sizes)) * n for i, n in zip(load.indices, strides, strict=True)
    ]
    if (steps := coefficients(place := sum(places, view.offset), loops)) is None:
        return None
    lengths = map(polynomial, arguments[-1].ty.shape.values)
    runs = [_Run(n, steps.get(i, poly(0))) for i, n in zip(stage.indices, lengths, strict=True)]
    start = place.replace({symbol(variable): poly(0) for variable in loops})
    return replace(view, offset=start, axes=[[] if run.length == 1 else [run] for run in runs])


def _gathered(builder: relax.BlockBuilder, view: _View, shape: Sequence[Expr]) -> Expr:
    """The view's elements as a tensor: a kernel, unless they are all its source's, in order."""
    if not view.offset and _joined(view) == _joined(_whole(view.source)):
        return relax.op.reshape(view.source, shape)
    count = math.prod(map(polynomial, view.source.ty.shape.values), start=poly(1))
    flat = builder.emit(relax.op.reshape(view.source, [count.expression]))

    def gather(
        x: te.Tensor, offset: Expr, strides: Sequence[Expr], lengths: Sequence[Expr]
    ) -> Expr:
        def element(*i: Expr) -> Expr:
            return x(sum((a * b for a, b in zip(i, strides, strict=True)), offset))

        return te.compute(lengths, element, "view")

    offset, strides = view.offset.expression, [each.expression for each in view.strides or ()]
    named = {"primfunc_name_hint": "view", "primfunc_attrs": AS_VIEW}
    return builder.call_te(gather, flat, offset, strides, shape, **named)
