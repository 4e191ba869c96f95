"""A graph that isn't static, as bytecode for the Relax VM.

These are the steps of relax.build, which has no way to take another code generator.
"""

import functools
import re

import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax import _ffi_api

from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.jobs import Job
from dlhub._compiler.models.caller import unsupported
from dlhub._compiler.models.lowering import backend_for, kernels_of, with_symbols
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import constant, distinct
from dlhub._compiler.tir.nodes import is_buffer
from dlhub._compiler.tir.rewrites import refusal, starting_with

_MAX_COUNT_BITS = 56  # so that an array's size in bytes is an int64 too


class Bytecode:
    """A graph's instructions and weights, and the `kernels` that they call, yet to be compiled."""

    def __init__(self, job: Job, module: tvm.IRModule) -> None:
        passes = tvm.transform.Sequential(backend_for(job).finalize_passes(job.target))
        module = _with_sorted_sizes(passes(_for_the_vm(job.name, module)))
        module = _calling_by_symbol(module, job.prefix)
        self._target, self._attributes = job.target, dict(module.attrs or {})
        self._builder = relax.ExecBuilder()
        try:
            self.kernels = kernels_of(_ffi_api.VMCodeGen(self._builder, module))
        except tvm.error.InternalError as error:
            if lacking := re.search(r"Offending call:\s*R\.([\w.]+)", str(error)):
                raise unsupported(job.name, f"relax.{lacking[1]}") from error
            raise

    def linked(self, code: RuntimeModule) -> RuntimeModule:
        """The VM's executable, given the kernels' machine code."""
        external = self._attributes.get("external_mods", [])
        constants = self._attributes.get("const_name_to_constant", {})
        return _ffi_api.VMLink(self._builder, self._target, code, external, constants)


def _for_the_vm(name: str, module: tvm.IRModule) -> tvm.IRModule:
    for variable, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[variable] = starting_with(_refusing_uncountable(name, function), function)
        else:  # TVM would allocate for the largest sizes in every call
            module[variable] = function.without_attr("tir_var_upper_bound")
    return module


def _refusing_uncountable(name: str, function: tirx.PrimFunc) -> list[Stmt]:
    """The VM's size for such an array has wrapped around, to a block that is far too small."""
    shapes = distinct(parameter.ty.shape for parameter in function.params if is_buffer(parameter))
    counts = [
        functools.reduce(tirx.Mul, (tirx.Cast("float64", size) for size in shape))
        for shape in shapes
        if sum(constant(size) is None for size in shape) > 1
    ]
    message = (
        f"{name}: one of its arrays would have over 2**{_MAX_COUNT_BITS} elements, which do not "
        "fit in memory. Pass smaller arrays"
    )
    return [refusal(count < 2.0**_MAX_COUNT_BITS, message) for count in counts]


def _with_sorted_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """TVM computes sizes in the order of their addresses, which would give each run a new key."""
    for variable, function in kernels_of(module).functions_items():
        is_tvms = re.fullmatch(r"shape_func\d*", variable.name_hint)
        if is_tvms and "tirx.is_host_func" in function.attrs:
            stores = sorted(tirx.stmt_list(function.body), key=str)
            module[variable] = function.with_body(tirx.stmt_seq(*stores))
    return module


def _calling_by_symbol(module: tvm.IRModule, prefix: str) -> tvm.IRModule:
    """The VM would look for a kernel under its variable's name."""
    kernels = kernels_of(module := with_symbols(module, prefix)).functions

    def renamed(variable: ir.Var) -> Expr:
        return relax.ExternFunc(prefix + variable.name_hint) if variable in kernels else variable

    for variable, function in module.functions_items():
        if variable not in kernels:
            module[variable] = tvm_ffi.structural_map(function, (ir.GlobalVar, renamed))
    return module
