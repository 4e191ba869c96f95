"""Which of a model's kernels become one: TVM decides, by the kind that it gives each."""

import itertools

import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax import transform

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import same
from dlhub._compiler.tir.nodes import is_buffer

_KIND = "op_pattern"
_ELEMENTWISE, _BROADCAST, _OPAQUE = 0, 1, 8


def with_kinds(module: tvm.IRModule) -> tvm.IRModule:
    """TVM takes `x[0, i]` for a broadcast even where nothing grows, which prevents fusing."""
    module = transform.AnnotateTIROpPattern()(module)
    for variable, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and function.attrs.get(_KIND) == _BROADCAST:
            *inputs, output = (p.ty.shape for p in function.params if is_buffer(p))
            if any(same(shape, output) for shape in inputs):
                module[variable] = function.with_attr(_KIND, _ELEMENTWISE)
    return module


def kept_alone(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return function.with_attr(_KIND, _OPAQUE)


def fused(module: tvm.IRModule) -> tvm.IRModule:
    return transform.FuseTIR()(_with_sizes_in_one_shape(transform.FuseOps()(module)))


def _with_sizes_in_one_shape(module: tvm.IRModule) -> tvm.IRModule:
    """TVM passes a group some sizes as scalars and the others as a shape, and fails on the mix."""
    groups = set()
    for variable, function in module.functions_items():
        if isinstance(function, relax.Function) and function.attrs.get("Primitive"):
            *others, last = function.params or [None]
            sizes = list(filter(_is_size, others))
            if sizes and isinstance(last.ty, relax.ShapeType):
                shape = ir.Var(last.name, relax.ShapeType([*sizes, *last.ty.values]))
                params = [*itertools.filterfalse(_is_size, others), shape]
                module[variable] = relax.Function(params, function.body, attrs=function.attrs)
                groups.add(variable)

    def gathered(call: Expr) -> Expr:
        if call.op not in groups:
            return call
        *others, last = call.args
        shape = relax.ShapeExpr([*filter(_is_size, others), *last.values])
        return ir.Call(call.op, [*itertools.filterfalse(_is_size, others), shape], ret_ty=call.ty)

    for variable, function in module.functions_items() if groups else ():
        if isinstance(function, relax.Function):
            module[variable] = tvm_ffi.structural_map(function, (ir.Call, gathered))
    return module


def _is_size(value: Expr) -> bool:
    return str(value.ty) == "int64"
