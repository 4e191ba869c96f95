"""Computes, once, every part of a model's graph that depends only on its weights."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import relax, tirx

from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._compiler.tir.nodes import is_gpu_scheduled

_BUILD = "tirx.build"


def folded(
    module: tvm.IRModule, build: Callable[[tirx.PrimFunc, TvmTarget], RuntimeModule]
) -> tvm.IRModule:
    """TVM runs those kernels here. It compiles them through a hook, which is `build` meanwhile."""
    failures: list[BaseException] = []

    def hook(function: tirx.PrimFunc, target: TvmTarget) -> RuntimeModule:
        if is_gpu_scheduled(function):
            raise ValueError("it runs only on a GPU")  # TVM then leaves the call as it is
        try:
            return build(function, target)
        except BaseException as error:  # TVM would swallow it
            failures.append(error)
            raise

    tvms_own = tvm_ffi.get_global_func(_BUILD)
    tvm_ffi.register_global_func(_BUILD, hook, override=True)
    try:
        module = relax.transform.FoldConstant()(module)
    finally:
        tvm_ffi.register_global_func(_BUILD, tvms_own, override=True)
    if failures:
        raise failures[0]
    return module
