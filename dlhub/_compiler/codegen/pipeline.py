"""The passes that turn PrimFuncs into a CPU's machine code: TVM's own, and dlhub's among them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tvm
from tvm import s_tir, tirx
from tvm.tirx.build import codegen_build

from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.analysis.aliases import TvmTarget
from dlhub._compiler.analysis.nodes import find
from dlhub._compiler.codegen import runtime, scratch, threads
from dlhub.kernels._runtime import connect_generated_code

Pass: TypeAlias = Any


def generate(module: tvm.IRModule, target: TvmTarget, *, schedule: bool = True) -> RuntimeModule:
    """The machine code of a module of PrimFuncs. Without `schedule` they run as written."""
    connect_generated_code()
    has_blocks = any(map(_has_blocks, module.functions.values()))
    passes = [
        tirx.transform.BindTarget(target.with_host(target)),
        *(_from_blocks() if has_blocks else _from_plain_loops()),
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        s_tir.transform.LoopPartition(),
        tirx.transform.VectorizeLoop(),
        s_tir.transform.InjectVirtualThread(),
        s_tir.transform.InjectDoubleBuffer(),
        tirx.transform.UnrollLoop(),
        s_tir.transform.RenormalizeSplitPattern(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        s_tir.transform.RewriteUnsafeSelect(),
        tirx.transform.FP8ComputeLegalize(),
        # Nothing is simplified from here on.
        _each(threads.with_chunked_loops),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.MakePackedAPI(),
        tirx.transform.FP8StorageLegalize(),
        tirx.transform.BF16StorageLegalize(),
        scratch.with_memory_placed,
        tirx.transform.LowerTVMBuiltin(),
        tirx.transform.LowerIntrin(),
    ]
    for step in passes:
        module = step(module)
    return codegen_build(_importing(module, runtime.LLVM_IR), target)


def _has_blocks(function: tirx.PrimFunc) -> bool:
    return bool(function.attrs.get("s_tir") or find(function.body, s_tir.SBlock))


def _from_blocks() -> list[Pass]:
    return [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.StmtSimplify(),
        s_tir.transform.AnnotateIrregularLoop(),
        s_tir.transform.InjectSoftwarePipeline(),
        s_tir.transform.LowerOpaqueBlock(),
    ]


def _from_plain_loops() -> list[Pass]:
    return [
        tirx.transform.LowerTIRx(),
        tirx.transform.StmtSimplify(),
        tirx.transform.LowerTIRxOpaque(),
    ]


def _each(change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> Pass:
    def apply(module: tvm.IRModule) -> tvm.IRModule:
        changed = {name: change(function) for name, function in module.functions_items()}
        return tvm.IRModule(changed, attrs=module.attrs)

    return apply


def _importing(module: tvm.IRModule, llvm_ir: str) -> tvm.IRModule:
    """LLVM inlines what any function calls of `llvm_ir`, and drops the rest."""
    for name, function in module.functions_items()[:1]:
        text = tvm.ir.StringImm(llvm_ir)
        module[name] = function.with_body(
            tirx.AttrStmt(0, "pragma_import_llvm", text, function.body)
        )
    return module
