"""Compiles a PrimFunc that is scheduled for a GPU: its kernels, and the host code around them."""

import tvm
from tvm import s_tir, tirx
from tvm.tirx.build import codegen_build, split_host_device_mods

from dlhub import _native
from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.analysis.aliases import TvmTarget
from dlhub._compiler.analysis.nodes import find
from dlhub._compiler.cuda import device_code, launches
from dlhub._compiler.cuda.compilers import DeviceCode
from dlhub.kernels._libraries._manifest import Record
from dlhub.kernels._runtime import load_cuda_runtime


def generate(
    function: tirx.PrimFunc, symbol: str, target: TvmTarget, *, to_link: bool
) -> tuple[RuntimeModule, Record]:
    """The module, and what the manifest says of any device code that is inside its host code.

    These are the steps of tirx.build, which has no place for a pass between them.
    """
    has_blocks = function.attrs.get("s_tir") or find(function.body, s_tir.SBlock)
    lower, finish_host, finish_device = tirx.get_tir_pipeline("s_tir" if has_blocks else "tirx")
    module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
    host, devices = split_host_device_mods(lower(tirx.transform.BindTarget(target)(module)))
    device = finish_device()(next(iter(devices.values()), tvm.IRModule({})))
    kernels = launches.launched_kernels(device)
    is_plain = launches.are_plain(host[symbol], kernels)
    if not is_plain and not to_link:
        load_cuda_runtime()
    with device_code.compiling_for_tvm(target):
        compiled = codegen_build(device, target)
    if not is_plain:
        linked = codegen_build(finish_host()(host), target.host)
        linked.import_module(compiled)
        return device_code.keep_loaded(linked), {}
    source = compiled.inspect_source("cuda")
    if not to_link and (hook := device_code.users_compiler()):
        code = DeviceCode(bytes(hook(source)))
    else:
        code = device_code.compile_source(source, str(target.attrs["arch"]))
    launcher = None if to_link else _native.kernel_launcher()
    host[symbol] = launches.with_own_launches(host[symbol], kernels, code, launcher)
    return codegen_build(finish_host()(host), target.host), device_code.requirements(code)
