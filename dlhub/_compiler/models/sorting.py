"""A stable argsort as TIR. TVM's own needs its runtime on the CPU, and a last axis on a GPU.

On both devices, sorted runs of doubling width merge from one copy of the keys into another.
"""

import math
from collections.abc import Callable, Sequence

import tvm
from tvm import ir, relax, tirx

from dlhub._compiler.cuda.rules.fallback import ON_HOST
from dlhub._compiler.models.fusing import kept_alone
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import dtype_of, operation
from dlhub._compiler.tir.rewrites import in_root_block, with_operators

_SERIAL, _PARALLEL = tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL


def sorts_integers(call: Expr) -> bool:
    """Whether it is an ascending argsort of integers, which is all that torch's sorts need."""
    is_argsort = operation(call) == "argsort" and not call.attrs.descending
    return is_argsort and "int" in str(call.args[0].ty.dtype)


def with_merge_sorts(module: tvm.IRModule, *, on_gpu: bool) -> tvm.IRModule:
    def merge_sort(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
        if not sorts_integers(call) or not isinstance(call.ty.shape, relax.ShapeExpr):
            return call
        shape, axis = list(call.ty.shape.values), int(call.attrs.axis) % call.ty.ndim
        parts = (shape[:axis], [shape[axis]], shape[axis + 1 :])
        rows = relax.op.reshape(call.args[0], [math.prod(part, start=index(1)) for part in parts])
        rows, dtype = builder.emit(rows), str(call.ty.dtype)
        sizes = [ir.Var(name, "int64") for name in ("outer", "length", "inner")]
        given = tirx.decl_buffer(sizes, str(rows.ty.dtype), "x")
        order = tirx.decl_buffer(sizes, dtype, "order")
        body = in_root_block((_by_element if on_gpu else _by_row)(given, order))
        kernel = builder.add_func(kept_alone(tirx.PrimFunc([given, order], body)), "argsort")
        result = relax.call_tir(kernel, [rows], relax.TensorType(rows.ty.shape, dtype))
        return relax.op.reshape(builder.emit(result), shape)

    return with_operators(module, merge_sort)


def _by_row(given: Buffer, order: Buffer) -> Stmt:
    """Sorts along the middle of three axes, with a thread for each row."""
    outer, length, inner = given.ty.shape
    keys, places = _copies(given, order, [length])
    count = _level_count(length)

    def row(i: Expr, j: Expr) -> Stmt:
        def start(k: Expr) -> Stmt:
            return _put((keys, places), [index(0), k], [given[i, k, j], k])

        def level(number: Expr) -> Stmt:
            pairs = ((length - 1) >> (number + 1)) + 1
            return _loops([pairs], lambda pair: _merge(keys, places, number, pair))

        return tirx.stmt_seq(
            *map(tirx.AllocBuffer, (keys, places)),
            _loops([length], start),
            _loops([count], level),
            _loops([length], lambda k: _put([order], [i, k, j], [places[count % 2, k]])),
        )

    return _loops([outer, inner], row, _PARALLEL)


def _merge(keys: Buffer, places: Buffer, level: Expr, pair: Expr) -> Stmt:
    """Two neighbouring runs become one, in the other copy. Ties go to the left."""
    length, side, left, right = keys.ty.shape[1], level % 2, _variable("left"), _variable("right")
    start, middle, end, source = (ir.Var(n, "int64") for n in ("start", "middle", "end", "source"))
    is_lesser = tirx.if_then_else(right[0] < end, keys[side, left[0]] <= keys[side, right[0]], True)
    is_left = tirx.if_then_else(left[0] < middle, is_lesser, False)

    def move(step: Expr) -> Stmt:
        return tirx.stmt_seq(
            tirx.Bind(source, tirx.Select(is_left, left[0], right[0])),
            _put(
                (keys, places), [1 - side, start + step], [keys[side, source], places[side, source]]
            ),
            _put(
                (left, right),
                [0],
                [left[0] + _one_if(source < middle), right[0] + _one_if(source >= middle)],
            ),
        )

    return tirx.stmt_seq(
        *map(tirx.AllocBuffer, (left, right)),
        tirx.Bind(start, pair << (level + 1)),
        tirx.Bind(middle, tirx.min(start + (index(1) << level), length)),
        tirx.Bind(end, tirx.min(middle + (index(1) << level), length)),
        _put((left, right), [0], [start, middle]),
        _loops([end - start], move),
    )


def _by_element(given: Buffer, order: Buffer) -> Stmt:
    """The same with a launch for each level, in which each element finds its own new place."""
    shape = list(given.ty.shape)
    copies = keys, places = _copies(given, order, shape)
    count = _level_count(shape[1])

    def level(number: Expr) -> Stmt:
        return _loops(shape, lambda *at: _moved(keys, places, number, *at), _PARALLEL)

    levels = _loops([count], level)
    return tirx.stmt_seq(
        *map(tirx.AllocBuffer, copies),
        _loops(shape, lambda *at: _put(copies, [index(0), *at], [given[at], at[1]]), _PARALLEL),
        tirx.For(levels.loop_var, index(0), count, _SERIAL, levels.body, annotations={ON_HOST: 1}),
        _loops(shape, lambda *at: _put([order], at, [places[(count % 2, *at)]]), _PARALLEL),
    )


def _moved(keys: Buffer, places: Buffer, level: Expr, i: Expr, k: Expr, j: Expr) -> Stmt:
    """An element moves past those of the neighbouring run that sort before it. It bisects that."""
    length, side, low, high = keys.ty.shape[2], level % 2, _variable("low"), _variable("high")
    run, middle = k >> level, ir.Var("middle", "int64")
    neighbour = (run ^ index(1)) << level
    key, other = keys[side, i, k, j], keys[side, i, middle, j]
    is_before = tirx.any(other < key, tirx.all(tirx.EQ(other, key), middle < k))
    narrowed = tirx.IfThenElse(
        is_before, _put([low], [0], [middle + 1]), _put([high], [0], [middle])
    )
    step = tirx.stmt_seq(tirx.Bind(middle, (low[0] + high[0]) >> 1), narrowed)
    place = k - ((run & index(1)) << level) + low[0] - neighbour
    return tirx.stmt_seq(
        *map(tirx.AllocBuffer, (low, high)),
        _put((low, high), [0], [neighbour, tirx.min(neighbour + (index(1) << level), length)]),
        tirx.While(low[0] < high[0], step),
        _put((keys, places), [1 - side, i, place, j], [key, places[side, i, k, j]]),
    )


def _copies(given: Buffer, order: Buffer, shape: Sequence[Expr]) -> tuple[Buffer, Buffer]:
    """Room for two copies of the keys, and of the places that they came from."""
    keys = tirx.decl_buffer([index(2), *shape], dtype_of(given), "keys")
    return keys, tirx.decl_buffer([index(2), *shape], dtype_of(order), "places")


def _level_count(length: Expr) -> Expr:
    return index(64) - tirx.clz(tirx.max(length - 1, index(1))).astype("int64")


def _variable(name: str) -> Buffer:
    return tirx.decl_buffer([1], "int64", name, scope="local")


def _one_if(condition: Expr) -> Expr:
    return condition.astype("int64")


def _put(buffers: Sequence[Buffer], place: Sequence[Expr], values: Sequence[Expr]) -> Stmt:
    pairs = zip(buffers, values, strict=True)
    return tirx.stmt_seq(*(tirx.BufferStore(b, v.astype(dtype_of(b)), place) for b, v in pairs))


def _loops(shape: Sequence[Expr], body: Callable[..., Stmt], kind: int = _SERIAL) -> Stmt:
    variables = [ir.Var("i", "int64") for _ in shape]
    nest = body(*variables)
    for variable, extent in reversed([*zip(variables, shape, strict=True)]):
        nest = tirx.For(variable, index(0), extent, kind, nest)
    return nest
