"""What every rule builds from: a launch, a barrier, and a choice between launches."""

from collections.abc import Callable, Mapping, Sequence

from tvm import ir, tirx

from dlhub._compiler.arithmetic.names import named
from dlhub._compiler.ir.stages import Axis, joint_extent
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, constant, index, substituted, wide
from dlhub._compiler.tir.nodes import children, dtype_of
from dlhub._compiler.tir.scopes import Loop

THREADS = 256
ALL_THREADS = 2**18  # about as many as a large GPU runs at once


def launch(blocks: Expr, body: Callable[[Expr, Expr], Stmt], threads: int = THREADS) -> Stmt:
    """`body` is given the block's number and the thread's. It may get a block where none is due."""
    block, thread = ir.Var("block", INDEX), ir.Var("thread", INDEX)
    nest = _bound(thread, index(threads), "threadIdx.x", body(block, thread))
    return _bound(block, blocks, "blockIdx.x", nest)


def for_each_point(loops: Sequence[Axis], statement: Stmt) -> Stmt:
    """A launch with a thread for each point."""
    count = joint_extent(loops)

    def body(block: Expr, thread: Expr) -> Stmt:
        point = block * THREADS + thread
        return when(point < count, with_names(coordinates(loops, point), statement))

    return launch(rounded_up(count, THREADS), body)


def coordinates(loops: Sequence[Loop], point: Expr) -> dict[Expr, Expr]:
    """The value of each loop's variable at a point, which counts along the last loop first."""
    values = {}
    for loop in reversed(loops):
        extent = tirx.max(wide(loop.extent), index(1))
        digit = point if loop is loops[0] else tirx.truncmod(point, extent)
        values[loop.var] = (wide(loop.start) + digit).astype(dtype_of(loop.var))
        point = tirx.truncdiv(point, extent)
    return values


def with_names(values: Mapping[Expr, Expr], body: Stmt) -> Stmt:
    """`body` with a value for each of some variables, which is computed once, before it.

    TVM could take minutes to find the range of an index with several divisions in it.
    """
    names = {var: named(var.name, value) for var, value in values.items() if children(value)}
    body = substituted(body, {**values, **{var: name.var for var, name in names.items()}})
    return tirx.stmt_seq(*names.values(), body)


def rounded_up(count: Expr, size: Expr | int) -> Expr:
    """How many parts of `size` hold `count`."""
    return (count + size - 1) // size


def log2_up(count: Expr, most: int) -> Expr:
    """The least power of two that holds `count`, as its exponent, but no more than `most`."""
    if (known := constant(count)) is not None:
        return index(min(max(known - 1, 0).bit_length(), most))
    return tirx.min(63 - index(tirx.clz(2 * tirx.max(count, 1) - 1)), most)


def shared_buffer(name: str, dtype: str, *shape: int) -> Buffer:
    return tirx.decl_buffer([*map(index, shape)], dtype, name, scope="shared")


def barrier() -> Stmt:
    """Every thread of a block must reach it. Each then sees what the others wrote."""
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def when(condition: Expr, *statements: Stmt) -> Stmt:
    """Statements that a thread runs if a condition holds. No barrier may be among them."""
    body = tirx.stmt_seq(*statements)
    return body if constant(condition) == 1 else tirx.IfThenElse(condition, body, None)


def only_if(condition: Expr, launches: Stmt) -> Stmt:
    """A loop that runs once or never: TVM refuses barriers under an `if`, even one on the host."""
    once, count = ir.Var("launch", "int32"), condition.astype("int32")
    return tirx.For(once, tirx.const(0, "int32"), count, tirx.ForKind.SERIAL, launches)


def either(
    condition: Expr, then: Callable[[], Stmt], other: Callable[[], Stmt] | None = None
) -> Stmt:
    """Launches that a condition on the sizes chooses. One that can't be chosen is never made."""
    if (known := constant(condition)) is not None:
        return then() if known else other() if other else tirx.Evaluate(0)
    if other is None:
        return only_if(condition, then())
    return tirx.stmt_seq(only_if(condition, then()), only_if(tirx.Not(condition), other()))


def _bound(variable: Expr, extent: Expr, tag: str, body: Stmt) -> Stmt:
    axis = tirx.IterVar(None, ir.Var(tag, INDEX), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(variable, index(0), extent, tirx.ForKind.THREAD_BINDING, body, axis)
