"""Compiles a PrimFunc that is scheduled for a GPU: its kernels, and the host code around them.

These are the steps of tirx.build, which has no place for a pass between them.
"""

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build
from tvm.tirx.compilation_pipeline import finalize_host_passes

from dlhub import _native
from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.analysis.aliases import TvmTarget
from dlhub._compiler.arithmetic.expansion import expanded
from dlhub._compiler.cuda import device_code, launches
from dlhub._compiler.cuda.compilers import DeviceCode
from dlhub._compiler.cuda.lowering import lowered
from dlhub._compiler.math.instructions import CpuInstructions
from dlhub._compiler.rewrites import importing
from dlhub.kernels._libraries._manifest import Record
from dlhub.kernels._runtime import load_cuda_runtime


def generate(
    function: tirx.PrimFunc, symbol: str, target: TvmTarget, *, to_link: bool
) -> tuple[RuntimeModule, Record]:
    """The module, and what the manifest says of any device code that is inside its host code."""
    module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
    host, device = lowered(module, target)
    kernels = launches.launched_kernels(device)
    if not launches.are_plain(host[symbol], kernels):
        if not to_link:
            load_cuda_runtime()
        return _for_tvms_runtime(host, device, target), {}
    with device_code.compiling_for_tvm(target):
        source = codegen_build(device, target).inspect_source("cuda")
    if not to_link and (hook := device_code.users_compiler()):
        code = DeviceCode(bytes(hook(source)))
    else:
        code = device_code.compile_source(source, str(target.attrs["arch"]))
    launcher = None if to_link else _native.kernel_launcher()
    host[symbol] = launches.with_own_launches(host[symbol], kernels, code, launcher)
    return _host_code(host, target), device_code.requirements(code)


def generate_all(module: tvm.IRModule, target: TvmTarget) -> RuntimeModule:
    """The code of a model's PrimFuncs, which TVM's runtime launches."""
    return _for_tvms_runtime(*lowered(module, target), target)


def _for_tvms_runtime(host: tvm.IRModule, device: tvm.IRModule, target: TvmTarget) -> RuntimeModule:
    linked = _host_code(host, target)
    if device.functions:
        with device_code.compiling_for_tvm(target):
            linked.import_module(codegen_build(device, target))
    return device_code.keep_loaded(linked)


def _host_code(host: tvm.IRModule, target: TvmTarget) -> RuntimeModule:
    texts: set[str] = set()
    host = finalize_host_passes()(expanded(host, CpuInstructions(texts)))
    for name, function in host.functions_items()[:1]:
        host[name] = importing(function, "\n".join(sorted(texts)))
    return codegen_build(host, target.host)
