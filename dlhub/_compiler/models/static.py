"""Which Relax functions need no virtual machine: those whose inputs' shapes fix every step."""

import tvm
from tvm import ir, relax, tirx

from dlhub._compiler.models.sorting import sorts_integers
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.nodes import operation, variables_in

_BECOME_KERNELS = ("call_tir", "cumsum", "cumprod")  # besides those that TVM has a rule for


def is_static(module: tvm.IRModule, entry: str) -> bool:
    """Whether it is a fixed list of kernels, on arrays whose shapes are known before it starts."""
    function = module[entry]
    axes = [size for each in function.params for size in _shape(each.ty) or ()]
    sizes = {each for each in (*axes, *function.params) if isinstance(each, ir.Var)}
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    return all(_is_known(each.ty, sizes) for each in function.params) and all(
        isinstance(binding, relax.VarBinding)
        and not isinstance(binding.var.ty, ir.PrimType)
        and _is_known(binding.var.ty, sizes)
        and _is_step(module, binding.value)
        for binding in bindings
    )


def _shape(type_: ir.Type) -> list[Expr] | None:
    is_shaped = isinstance(type_, relax.TensorType) and isinstance(type_.shape, relax.ShapeExpr)
    return list(type_.shape.values) if is_shaped else None


def _is_known(type_: ir.Type, sizes: set[IrNode]) -> bool:
    if isinstance(type_, ir.TupleType):
        return all(_is_known(field, sizes) for field in type_.fields)
    if (shape := _shape(type_)) is None:
        return isinstance(type_, ir.PrimType)
    return type_.dtype is not None and sizes.issuperset(variables_in(shape))


def _is_step(module: tvm.IRModule, value: Expr) -> bool:
    if not isinstance(value, ir.Call):
        return isinstance(value, ir.Var | ir.GenericConst | ir.Tuple | ir.TupleGetItem)
    if isinstance(value.op, ir.GlobalVar):  # a check of the sizes
        callee = module[value.op]
        return isinstance(callee, tirx.PrimFunc) and "tirx.is_host_func" in callee.attrs
    if not isinstance(value.op, ir.Op):
        return False
    has_rule = value.op.get_attr("FLegalize") is not None
    return has_rule or operation(value) in _BECOME_KERNELS or sorts_integers(value)
