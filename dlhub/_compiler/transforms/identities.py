"""What te's reductions start from, where that gives other values than NumPy's.

te starts a maximum from the lowest finite number, and topi starts `argmax` from the place -1.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import s_tir, tirx

from dlhub._compiler.arithmetic.sealing import accumulated
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import constant, loads_in, same
from dlhub._compiler.tir.nodes import (
    dtype_of,
    find,
    is_float,
    is_gpu_scheduled,
    is_reduced,
    operation,
)
from dlhub._compiler.tir.rewrites import with_block_parts

_TVMS_START = {tirx.Max: tirx.min_value, tirx.Min: tirx.max_value}


def with_identities(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with te's maxima starting from the infinities, and NumPy's `argmax` for topi's."""
    blocks = find(function.body, s_tir.SBlock)
    kinds: dict[Buffer, type] = {}
    for block in blocks:
        store = block.body
        is_store = isinstance(store, tirx.BufferStore) and any(map(is_reduced, block.iter_vars))
        if is_store and type(store.value) in _TVMS_START and accumulated(store) is not None:
            pads = [x.source for x in loads_in(store) if x.source.name.startswith("pad_temp")]
            kinds |= dict.fromkeys([store.buffer, *pads], type(store.value))
    # TVM reduces across a GPU's threads only by the combiners that it knows.
    may_change_combiners = not is_gpu_scheduled(function)

    def started(store: Stmt) -> Stmt:
        if store.buffer not in kinds or not is_float(store.buffer):
            return store
        return tirx.BufferStore(
            store.buffer, _outermost(store.value, kinds[store.buffer]), store.indices
        )

    def changed(block: IrNode) -> IrNode:
        if block.init is None:  # a schedule may have moved it out, and topi pads a pool with it
            is_start = block.name_hint.endswith("_init") or block.name_hint.startswith("pad_temp")
            is_store = isinstance(block.body, tirx.BufferStore)
            return (
                with_block_parts(block, body=started(block.body))
                if is_start and is_store
                else block
            )
        if isinstance(block.init, tirx.BufferStore):
            return with_block_parts(block, init=started(block.init))
        return _with_numpys_choice(block) if may_change_combiners and is_search(block) else block

    return tvm_ffi.structural_map(function, (s_tir.SBlock, changed))


def identity(kind: type, dtype: str) -> Expr:
    """What a `Max` or a `Min` of floats starts from: an infinity, if the type has one."""
    limits: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    if np.isinf(np.array(math.inf).astype(dtype)):
        return tirx.const(-math.inf if kind is tirx.Max else math.inf, dtype)
    return tirx.const(float(limits.min if kind is tirx.Max else limits.max), dtype)


def _outermost(start: Expr, kind: type) -> Expr:
    """The identity in place of the finite number that TVM takes for it."""
    if operation(start) == "if_then_else":
        return tirx.if_then_else(*start.args[:2], _outermost(start.args[2], kind))
    is_tvms = isinstance(start, tirx.FloatImm) and same(start, _TVMS_START[kind](start.ty))
    return identity(kind, dtype_of(start)) if is_tvms else start


def is_search(block: IrNode) -> bool:
    """Whether it reduces to a place and a value, and starts from the place -1."""
    starts = tirx.stmt_list(block.init)
    is_pair = [type(start) for start in starts] == [tirx.BufferStore] * 2
    return is_pair and constant(starts[0].value) == -1


def keeps_place(kind: type, place: Expr, best: Expr, term: Expr, wins_tie: Expr) -> Expr:
    """Whether a search for the `Max` or the `Min` stays at `place` when it meets `term`."""
    beats, ties = (tirx.GT if kind is tirx.Max else tirx.LT)(best, term), tirx.EQ(best, term)
    if is_float(best):
        beats = tirx.Or(beats, tirx.And(tirx.NE(best, best), tirx.EQ(term, term)))
        ties = tirx.Or(ties, tirx.And(tirx.NE(best, best), tirx.NE(term, term)))
    return tirx.And(place >= 0, tirx.Or(beats, tirx.And(ties, wins_tie)))


def _with_numpys_choice(block: IrNode) -> IrNode:
    """topi's `argmax` and `argmin`, taking the first term whatever it is, and then a NaN."""
    statements = tirx.stmt_list(block.body)
    if [type(each) for each in statements] != [tirx.Bind] * 2 + [tirx.BufferStore] * 2:
        return block
    place, value = (each.value for each in statements[:2])
    if not isinstance(place, tirx.Select) or not isinstance(value, tirx.Select):
        return block
    beats, best, term = value.condition, value.true_value, value.false_value
    earlier = getattr(getattr(place.condition, "b", None), "b", None)
    ties = tirx.EQ(best, term)
    if earlier is None or not same(place.condition, tirx.Or(beats, tirx.And(ties, earlier))):
        return block
    if not (is_max := same(beats, tirx.GT(best, term))) and not same(beats, tirx.LT(best, term)):
        return block
    kind, starts = tirx.Max if is_max else tirx.Min, tirx.stmt_list(block.init)
    stays = keeps_place(kind, place.true_value, best, term, earlier)
    choices = [tirx.Select(stays, place.true_value, place.false_value), kind(best, term)]
    names = [tirx.Bind(old.var, new) for old, new in zip(statements, choices, strict=False)]
    start = tirx.BufferStore(starts[1].buffer, _outermost(starts[1].value, kind), starts[1].indices)
    body, init = tirx.stmt_seq(*names, *statements[2:]), tirx.stmt_seq(starts[0], start)
    return with_block_parts(block, body=body, init=init)
