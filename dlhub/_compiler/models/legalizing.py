"""From Relax operators to kernels: TVM's rules, with dlhub's for lookups and transposed weights."""

import math

import tvm
from tvm import ir, relax, te, tirx, topi
from tvm.relax import transform

from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.nodes import operation
from dlhub._compiler.transforms.normal_form import normalized


def passes(name: str, *, on_gpu: bool) -> list[tvm.transform.Pass]:
    """On a GPU a reshape stays, to share its operand's memory: a division costs more there."""
    kept = ["relax.reshape"] if on_gpu else []
    rules = {"relax.take": _take, "relax.matmul": _matmul}
    return [
        transform.LegalizeOps(rules, skip_ops=["relax.permute_dims", *kept]),
        transform.DeadCodeElimination(),
        transform.LegalizeOps(rules, skip_ops=kept),
        tirx.transform.Apply(lambda function: normalized(name, function)),
    ]


def _matmul(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
    """A transposed matrix is read where it lies. Folded, a tied weight would be stored twice."""
    a, b = call.args
    source: Expr = builder.lookup_binding(b) if isinstance(b, ir.Var) else None
    is_turned = operation(source) == "permute_dims" and b.ty.ndim == 2
    if not is_turned or [int(axis) % 2 for axis in source.attrs.axes or (1, 0)] != [1, 0]:
        return call.op.get_attr("FLegalize")(builder, call)
    dtype = str(call.ty.dtype)

    def product(rows: IrNode, columns: IrNode) -> IrNode:
        k = te.reduce_axis((0, rows.shape[-1]), "k")

        def element(*i: Expr) -> Expr:
            return te.sum(rows(*i[:-1], k).astype(dtype) * columns(i[-1], k).astype(dtype), k)

        return te.compute([*rows.shape[:-1], columns.shape[0]], element, "matmul")

    return builder.call_te(product, a, source.args[0], primfunc_name_hint="linear")


def _take(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
    """A lookup whose index can be seen, and so checked. TVM's own may wrap it around."""
    (source, indices), axis, mode = call.args, call.attrs.axis, call.attrs.mode
    if mode != "fast" or not isinstance(indices.ty, relax.TensorType):
        return builder.call_te(topi.take, source, indices, axis, mode=mode)
    if axis is None:
        source = builder.emit_te(topi.reshape, source, [math.prod(source.ty.shape.values)])
    first = int(axis or 0) % source.ty.ndim
    counts_back = isinstance(indices, ir.GenericConst)  # x[-1] arrives as it was written

    def take(table: IrNode, places: IrNode) -> IrNode:
        shape, last = list(table.shape), first + places.ndim

        def element(*i: Expr) -> Expr:
            place = places(*i[first:last]).astype("int64")
            place = tirx.Select(place < 0, place + shape[first], place) if counts_back else place
            return table(*i[:first], place, *i[last:])

        return te.compute([*shape[:first], *places.shape, *shape[first + 1 :]], element, "take")

    return builder.call_te(take, source, indices)
