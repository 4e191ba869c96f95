"""Which of a model's kernels become one: TVM decides, by the kind that it gives each."""

import itertools

import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax import transform

from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.nests import Step
from dlhub._compiler.ir.stages import Stage, extents_of
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.blocks import as_plain_loops
from dlhub._compiler.tir.expressions import DIVISIONS, are_equal, constant, index, loads_in, same
from dlhub._compiler.tir.nodes import find, is_buffer
from dlhub._compiler.transforms.fusion import steps_of

_KIND = "op_pattern"
_ELEMENTWISE, _BROADCAST, _INJECTIVE, _REDUCTION, _OPAQUE = 0, 1, 2, 3, 8
AS_VIEW = {_KIND: _INJECTIVE}  # TVM would take a kernel with symbolic strides for opaque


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


def with_views_in_products(module: tvm.IRModule) -> tvm.IRModule:
    """A GPU's product copies its operands at any strides, so a kernel that transposes one joins it.

    TVM joins nothing to the front of a product, but does join elementwise work to a reduction.
    """
    module = module.clone()
    for variable, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            kind = _REDUCTION if _is_product(function) else _OPAQUE
            module[variable] = function.with_attr(
                _KIND, _ELEMENTWISE if _is_view(function) else kind
            )
    return fused(module)


def lone_map(kernel: tirx.PrimFunc) -> Stage | None:
    """The one stage of a kernel that fills its last parameter, an element at each point."""
    match _steps(kernel):
        case [Stage(reduction=None, guards=()) as stage] if stage.buffer.same_as(kernel.params[-1]):
            lengths = extents_of(stage.axes)
            pairs = zip(stage.indices, stage.buffer.ty.shape, strict=True)
            is_whole = all(
                are_equal(lengths.pop(i, index(int(constant(i) == 0))), n) for i, n in pairs
            )
            return stage if is_whole and not lengths else None
    return None


def _steps(kernel: tirx.PrimFunc) -> list[Step]:
    plain = None if "tirx.is_host_func" in kernel.attrs else as_plain_loops(kernel)
    return [] if plain is None else steps_of(plain.body, is_math_cheap=True)[0]


def _is_product(kernel: tirx.PrimFunc) -> bool:
    return any(isinstance(step, Stage) and Contraction.of(step) for step in _steps(kernel))


def _is_view(kernel: tirx.PrimFunc) -> bool:
    """Whether it picks elements at equal steps, and at most casts them."""
    if (stage := lone_map(kernel)) is None:
        return False
    load = stage.value.value if isinstance(stage.value, tirx.Cast) else stage.value
    return isinstance(load, ir.TensorLoad) and not (
        find(load.indices, *DIVISIONS) or loads_in(load.indices)
    )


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
