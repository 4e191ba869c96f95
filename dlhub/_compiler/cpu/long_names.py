"""Keeps TVM from writing out a long chain of names in full.

Before:  rows = min(length, n - start)          After:  cell[0] = min(length, n - start)
                                                        rows = cell[0]

TVM's last passes and its code generator put each name's value in place of the name, even inside a
call, and then simplify. Names that are defined by names make that take minutes. TVM doesn't look
into memory, and LLVM keeps such a cell in a register.
"""

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import dtype_of, find, is_integer

_MAX_NODES = 64


def with_long_names_in_memory(function: tirx.PrimFunc) -> tirx.PrimFunc:
    sizes: dict[Expr, int] = {}  # of each name's value, written out in full

    def shortened(name: tirx.Bind) -> Stmt:
        if not is_integer(name.var):
            return name
        size = sum(sizes.get(node, 1) for node in find(name.value, ir.Expr))
        if size <= _MAX_NODES:
            sizes[name.var] = size
            return name
        cell = local_buffer("cell", dtype_of(name.var), 1)
        store = tirx.BufferStore(cell, name.value, [index(0)])
        return tirx.stmt_seq(tirx.AllocBuffer(cell), store, tirx.Bind(name.var, cell[index(0)]))

    return tvm_ffi.structural_map(function, (tirx.Bind, shortened))
