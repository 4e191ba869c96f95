"""Vectors whose elements lie evenly far apart, loaded and stored one element at a time.

TVM does the same, but computes their addresses as a vector too, and takes each out of it again.
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.dtypes import lanes_of
from dlhub._compiler.tir.expressions import SUMS_AND_PRODUCTS, constant
from dlhub._compiler.tir.nodes import dtype_of


def with_scalar_addresses(store: Stmt) -> Stmt:
    """A statement that has been vectorized, and whose buffers are flat."""

    def gathered(load: Expr) -> Expr:
        if not (places := _places(load.indices[-1])):
            return load
        elements = [tirx.BufferLoad(load.source, [place]) for place in places]
        return tirx.Shuffle(elements, list(range(len(places))))

    store = tvm_ffi.structural_map(store, (ir.TensorLoad, gathered))
    if not isinstance(store, tirx.BufferStore) or not (places := _places(store.indices[-1])):
        return store
    vector = ir.Var("vector", store.value.ty)
    each = (
        tirx.BufferStore(store.buffer, tirx.Shuffle([vector], [lane]), [place])
        for lane, place in enumerate(places)
    )
    # TVM's analyzer fails on a name for a cast of a comparison, and doesn't look into a shuffle.
    value = tirx.Shuffle([store.value], list(range(len(places))))
    return tirx.stmt_seq(tirx.Bind(vector, value), *each)


def _places(position: Expr) -> list[Expr]:
    """Each lane of an index, unless they lie side by side or it takes a vector to compute them."""
    lanes = lanes_of(dtype_of(position))
    if lanes == 1 or (isinstance(position, tirx.Ramp) and constant(position.stride) == 1):
        return []
    if (found := _base_and_stride(position)) is None:
        return []
    return [found[0] + found[1] * lane for lane in range(lanes)]


def _base_and_stride(node: Expr) -> tuple[Expr, Expr] | None:
    if isinstance(node, tirx.Ramp):
        return node.base, node.stride
    if isinstance(node, tirx.Broadcast):
        return node.value, tirx.const(0, dtype_of(node.value))
    if not isinstance(node, SUMS_AND_PRODUCTS):
        return None
    if not (a := _base_and_stride(node.a)) or not (b := _base_and_stride(node.b)):
        return None
    if isinstance(node, tirx.Mul):
        is_linear = 0 in (constant(a[1]), constant(b[1]))
        return (a[0] * b[0], a[0] * b[1] + a[1] * b[0]) if is_linear else None
    return (a[0] + b[0], a[1] + b[1]) if isinstance(node, tirx.Add) else (a[0] - b[0], a[1] - b[1])
