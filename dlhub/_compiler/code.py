"""From PrimFuncs that are checked, and scheduled if they are for a GPU, to either device's code."""

from dataclasses import replace

import tvm
from tvm import tirx

from dlhub._compiler.cpu import pipeline as cpu
from dlhub._compiler.cuda import pipeline as cuda
from dlhub._compiler.linking import Part
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._kernels.program import Build


def generate(
    module: tvm.IRModule,
    build: Build,
    target: TvmTarget,
    *,
    schedule: bool,
    to_link: bool,
    caller: tirx.PrimFunc | None = None,
) -> tuple[Part, Build]:
    """The code, and `build` with what that code needs of memory.

    `caller` is one more function, as host/callers.py describes.
    """
    if target.kind.name != "cuda":
        code = cpu.generate(module, target, schedule=schedule, caller=caller)
        return Part(code, {}), replace(build, pooled=False)
    code, record, takes_scratch, pooled = cuda.generate(
        module, target, to_link=to_link, caller=caller
    )
    build = replace(build, takes_scratch=takes_scratch, pooled=pooled, on_runtime=pooled)
    return Part(code, record), build
