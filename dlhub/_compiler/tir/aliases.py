"""Names for TVM's objects, whose classes mypy can't follow."""

from typing import Any, TypeAlias

IrNode: TypeAlias = Any
"""Any node of TIR or Relax."""
Stmt: TypeAlias = Any
Expr: TypeAlias = Any
Buffer: TypeAlias = Any
"""A variable whose type is a buffer's."""
TvmTarget: TypeAlias = Any
"""A `tvm.target.Target`."""
