"""A lowered Relax module as a VM executable, with dlhub's machine code for its kernels."""

import tvm
from tvm import relax, tirx
from tvm.relax import _ffi_api

from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.analysis.aliases import TvmTarget
from dlhub._compiler.codegen.pipeline import generate
from dlhub._compiler.cuda.pipeline import generate_all


def generate_executable(
    module: tvm.IRModule, target: TvmTarget, *, schedule: bool = True
) -> RuntimeModule:
    # These are the steps of relax.build, which has no way to take another code generator.
    builder = relax.ExecBuilder()
    rest = _ffi_api.VMCodeGen(builder, module)
    kernels = {name: f for name, f in rest.functions_items() if isinstance(f, tirx.PrimFunc)}
    if target.kind.name == "cuda":
        code = generate_all(tvm.IRModule(kernels), target)
    else:
        code = generate(tvm.IRModule(kernels), target, schedule=schedule)
    attributes = dict(module.attrs or {})
    external = attributes.get("external_mods", []), attributes.get("const_name_to_constant", {})
    return _ffi_api.VMLink(builder, target, code, *external)
