"""A GPU's exact arithmetic. CUDA C++ fuses `a * b + c`, and leaves a signed overflow undefined."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import kind_of
from dlhub._compiler.tir.aliases import Expr, Stmt, TvmTarget
from dlhub._compiler.tir.dtypes import bits_of
from dlhub._compiler.tir.nodes import dtype_of, find
from dlhub._compiler.tir.rewrites import unrolled

_NAMES = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul", tirx.Div: "div"}
_FIRST_WITH_BFLOAT16 = 80


class CudaInstructions:
    """The `Instructions` of one architecture."""

    def __init__(self, target: TvmTarget) -> None:
        self._target = target
        self._functions: dict[ir.GlobalVar, tirx.PrimFunc] = {}
        number = int("".join(filter(str.isdigit, str(target.attrs["arch"]))))
        self.native: Collection[str] = (
            ("float16", "bfloat16") if number >= _FIRST_WITH_BFLOAT16 else ("float16",)
        )

    def unfused(self, kind: Any, a: Expr, b: Expr) -> Expr:
        prefix = "d" if bits_of(dtype_of(a)) == 64 else "f"
        return tirx.call_pure_extern(dtype_of(a), f"__{prefix}{_NAMES[kind]}_rn", a, b)

    def function(self, name: str, parameters: Sequence[Expr], body: Expr) -> Callable[..., Expr]:
        symbol = ir.GlobalVar(f"dlhub_{name}")
        # TVM would write `return` ahead of the statements that a value needs.
        result = ir.Var("result", body.ty)
        statements = tirx.SeqStmt([tirx.Bind(result, body), tirx.Return(result)])
        self._functions[symbol] = tirx.PrimFunc(parameters, statements, body.ty)
        return lambda *operands: ir.Call(symbol, operands, ret_ty=body.ty)

    def add_functions(self, module: tvm.IRModule) -> None:
        for symbol, function in self._functions.items():
            module[symbol] = function.with_attr("target", self._target)

    def with_printable_vectors(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """A sealed function, in whose vector loops there is only what TVM can write as CUDA C++."""
        floats = {"float32", *self.native}

        def is_printable(call: Expr) -> bool:
            is_simple = kind_of(call) in (*_NAMES, tirx.Cast)
            return is_simple and floats.issuperset(map(dtype_of, (call, *call.args)))

        def changed(loop: Stmt) -> Stmt:
            if loop.kind != tirx.ForKind.VECTORIZED:
                return loop
            is_kept = all(map(is_printable, filter(kind_of, find(loop.body, ir.Call))))
            return loop if is_kept else unrolled(loop)

        return tvm_ffi.structural_map(function, (tirx.For, changed))
