"""Loops whose lengths come from arrays, as a sparse matrix's rows do.

Before:  for j in range(d):                         After:  length = stops[i] - starts[i]
             for k in range(stops[i] - starts[i]):          for j in range(d):
                 y[i, j] += x[starts[i] + k, j]                 for k in range(length):
                                                                    y[i, j] += x[starts[i] + k, j]

For one `i` the length is then a size like any other, and the loops are a plain reduction.
"""

from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import is_transparent
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import loads_in, uses
from dlhub._compiler.tir.nodes import dtype_of, find


def with_lengths_named(body: Stmt) -> tuple[list[Stmt], Stmt]:
    """The names for those lengths that stay the same all through `body`, and it in their terms."""
    names: list[Stmt] = []
    if not loads_in([loop.extent for loop in find(body, tirx.For)]) or not is_transparent(body):
        return names, body
    changing = [loop.loop_var for loop in find(body, tirx.For)]
    changing += [name.var for name in find(body, tirx.Bind)]
    changing += [node.buffer for node in find(body, tirx.BufferStore, tirx.AllocBuffer)]

    def named(node: Stmt, reached: list[Expr]) -> Stmt:
        if isinstance(node, tirx.SeqStmt):
            return tirx.stmt_seq(*(named(each, reached) for each in node.seq))
        if not isinstance(node, tirx.For) or uses(extent := node.extent, *changing):
            return node
        if loads_in(extent):
            # What it reads is known to exist only where the loop is reached.
            for condition in reversed(reached):
                extent = tirx.if_then_else(condition, extent, tirx.const(0, dtype_of(extent)))
            names.append(tirx.Bind(length := ir.Var("length", extent.ty), extent))
            extent = length
        inner = named(node.body, [*reached, extent > 0])
        return tirx.For(node.loop_var, node.min, extent, node.kind, inner, step=node.step)

    return names, named(body, [])
