"""The passes that turn PrimFuncs into a CPU's machine code: TVM's own, and dlhub's among them."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import tvm
from tvm import s_tir, tirx
from tvm.tirx.build import codegen_build

from dlhub._base.aliases import RuntimeModule
from dlhub._compiler import math
from dlhub._compiler.analysis.aliases import TvmTarget
from dlhub._compiler.analysis.nodes import find
from dlhub._compiler.codegen import bfloat16, levels, masks, runtime, scratch, threads
from dlhub._compiler.schedule import cpu
from dlhub._compiler.schedule.combiners import keeping_nan
from dlhub._compiler.targets import cpu_levels
from dlhub.kernels._runtime import connect_generated_code

Pass: TypeAlias = Any

_log = logging.getLogger(__name__)


def generate(module: tvm.IRModule, target: TvmTarget, *, schedule: bool = True) -> RuntimeModule:
    """The machine code of a module of PrimFuncs. Without `schedule` they run as written."""
    connect_generated_code()
    targets = cpu_levels(target)
    versions = []
    for level, each in enumerate(targets):
        finish = functools.partial(levels.as_version, level=level, count=len(targets))
        with each:
            versions.append(_version(module, each, _each(finish), schedule=schedule))
    for newer in versions[1:]:
        versions[0].import_module(newer)
    return versions[0]


def as_compiled(function: tirx.PrimFunc, target: TvmTarget, *, schedule: bool) -> tirx.PrimFunc:
    """The loops that `generate` makes machine code of."""
    function = keeping_nan(function)
    return cpu.scheduled(function, target) if schedule else function


def for_tvms_build(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function`, changed so that `tirx.build` gives the values that `generate` would."""
    functions = math.Definitions(tvm.target.Target("llvm"), inline=False)
    function = functions.called_by(keeping_nan(function))
    return _with_import(function, functions.llvm_ir) if functions.llvm_ir else function


def _version(
    module: tvm.IRModule, target: TvmTarget, finish: Pass, *, schedule: bool
) -> RuntimeModule:
    if schedule:
        try:
            return _compiled(module, target, finish, schedule=True)
        except Exception:
            _log.info("its schedule can't be compiled, so it runs as written", exc_info=True)
    return _compiled(module, target, finish, schedule=False)


def _compiled(
    module: tvm.IRModule, target: TvmTarget, finish: Pass, *, schedule: bool
) -> RuntimeModule:
    functions = math.Definitions(target, inline=schedule)
    passes = [
        _each(lambda function: as_compiled(function, target, schedule=schedule)),
        tirx.transform.BindTarget(target.with_host(target)),
        _each(_as_opaque_loops),
        _each(math.with_vectorizable_calls),
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        s_tir.transform.LoopPartition(),
        _each(lambda function: masks.with_masks(function, target)),
        tirx.transform.VectorizeLoop(),
        s_tir.transform.InjectVirtualThread(),
        s_tir.transform.InjectDoubleBuffer(),
        tirx.transform.UnrollLoop(),
        _each(_simplified),
        tirx.transform.FP8ComputeLegalize(),
        # Nothing is simplified from here on.
        _each(threads.with_chunked_loops),
        _each(functions.called_by),
        _each(bfloat16.with_bits_broadcast),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.MakePackedAPI(),
        tirx.transform.FP8StorageLegalize(),
        tirx.transform.BF16StorageLegalize(),
        scratch.with_memory_placed,
        tirx.transform.LowerTVMBuiltin(),
        tirx.transform.LowerIntrin(),
        finish,
    ]
    for step in passes:
        module = step(module)
    llvm_ir = runtime.LLVM_IR + masks.LLVM_IR + levels.LLVM_IR + functions.llvm_ir
    return codegen_build(_importing(module, llvm_ir), target)


def _as_opaque_loops(function: tirx.PrimFunc) -> tirx.PrimFunc:
    if not function.attrs.get("s_tir") and not find(function.body, s_tir.SBlock):
        return _through(function, _from_plain_loops())
    # Its blocks are gone, and an index that runs on into the next row would mislead the compaction.
    is_scheduled = function.attrs.get(cpu.SCHEDULED)
    return _through(function, [tirx.transform.StmtSimplify()] if is_scheduled else _from_blocks())


def _simplified(function: tirx.PrimFunc) -> tirx.PrimFunc:
    # TVM takes a vector's mask for true inside a Select on it, so it would unmask the loads there.
    if function.attrs.get(cpu.SCHEDULED):
        return function
    passes = [
        s_tir.transform.RenormalizeSplitPattern(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        s_tir.transform.RewriteUnsafeSelect(),
    ]
    return _through(function, passes)


def _through(function: tirx.PrimFunc, passes: list[Pass]) -> tirx.PrimFunc:
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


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
        module[name] = _with_import(function, llvm_ir)
    return module


def _with_import(function: tirx.PrimFunc, llvm_ir: str) -> tirx.PrimFunc:
    text = tvm.ir.StringImm(llvm_ir)
    return function.with_body(tirx.AttrStmt(0, "pragma_import_llvm", text, function.body))
