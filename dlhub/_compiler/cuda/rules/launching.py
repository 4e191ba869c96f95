"""What every rule builds from: a launch, a barrier, and a choice between launches."""

from collections.abc import Callable, Sequence

from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import INDEX, constant, index, wide
from dlhub._compiler.tir.nodes import dtype_of
from dlhub._compiler.tir.scopes import Loop

THREADS = 256


def launch(blocks: Expr, body: Callable[[Expr, Expr], Stmt], threads: int = THREADS) -> Stmt:
    """`body` is given the block's number and the thread's. It may get a block where none is due."""
    block, thread = ir.Var("block", INDEX), ir.Var("thread", INDEX)
    nest = _bound(thread, index(threads), "threadIdx.x", body(block, thread))
    return _bound(block, blocks, "blockIdx.x", nest)


def coordinates(loops: Sequence[Loop], point: Expr) -> dict[Expr, Expr]:
    """The value of each loop's variable at a point, which counts along the last loop first."""
    values = {}
    for loop in reversed(loops):
        extent = tirx.max(wide(loop.extent), index(1))
        digit = point if loop is loops[0] else tirx.truncmod(point, extent)
        values[loop.var] = (wide(loop.start) + digit).astype(dtype_of(loop.var))
        point = tirx.truncdiv(point, extent)
    return values


def rounded_up(count: Expr, size: Expr | int) -> Expr:
    """How many parts of `size` hold `count`."""
    return (count + size - 1) // size


def shared_buffer(name: str, dtype: str, *shape: int) -> Buffer:
    return tirx.decl_buffer([*map(index, shape)], dtype, name, scope="shared")


def barrier() -> Stmt:
    """Every thread of a block must reach it. Each then sees what the others wrote."""
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def only_if(condition: Expr, launches: Stmt) -> Stmt:
    """A loop that runs once or never: TVM refuses barriers under an `if`, even one on the host."""
    once, count = ir.Var("launch", "int32"), condition.astype("int32")
    return tirx.For(once, tirx.const(0, "int32"), count, tirx.ForKind.SERIAL, launches)


def either(condition: Expr, then: Callable[[], Stmt], other: Callable[[], Stmt]) -> Stmt:
    """Launches that a condition on the sizes chooses. One that can't be chosen is never made."""
    if (known := constant(condition)) is not None:
        return then() if known else other()
    return tirx.stmt_seq(only_if(condition, then()), only_if(tirx.Not(condition), other()))


def _bound(variable: Expr, extent: Expr, tag: str, body: Stmt) -> Stmt:
    axis = tirx.IterVar(None, ir.Var(tag, INDEX), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(variable, index(0), extent, tirx.ForKind.THREAD_BINDING, body, axis)
