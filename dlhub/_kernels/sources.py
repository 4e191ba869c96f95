"""Kernels over code that is compiled already, and the checks of `dlhub.kernel`'s options."""

import sys
from dataclasses import replace
from types import MethodType

from dlhub._base.aliases import Argument, PackedFunction, RuntimeModule
from dlhub._base.devices import Device
from dlhub._base.errors import ArgumentError, suggestion, type_name
from dlhub._base.ffi import ffi
from dlhub._base.limits import MAX_PARAMETERS
from dlhub._kernels.core import KernelCore
from dlhub._kernels.generic.kernel import GenericKernel, unspecialised
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.program import Build, Program
from dlhub._kernels.runtime import keep_children_off_tvms_pool, may_use_cuda_pools
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.signature import Access, Kind, Signature


def wrap_compiled(
    source: object,
    signature: Signature | None,
    outputs: tuple[str | int, ...] | None,
    *,
    align: int | None,
    strided: bool,
    copy: bool | None,
) -> Kernel:
    """A kernel over a compiled function, a global function's name, or another kernel's code."""
    base = core_of(source if isinstance(source, Kernel) else Kernel(_compiled(source), None))
    if isinstance(source, GenericKernel):
        raise unspecialised(base.name)
    contract = base.contract
    if signature is not None:
        _check_agreement(base, signature)
        contract = replace(contract, signature=signature, written=None)
    if outputs is not None:
        contract = replace(contract, **_declare_outputs(base.name, contract.signature, outputs))
    contract = replace(contract, align=align or contract.align, strided=strided or contract.strided)
    return Kernel(base.program, **vars(contract), copy=base.copy if copy is None else copy)


class _Function(Program):
    """A function that someone else compiled."""

    def __init__(
        self, name: str, function: PackedFunction, devices: frozenset[str] | None = None
    ) -> None:
        self.name, self._function, self.devices = name, function, devices

    def build(self, device: Device) -> Build:
        keep_children_off_tvms_pool()
        return Build(self._function, on_runtime=may_use_cuda_pools(self._function))

    def saved(self) -> Program:
        raise ArgumentError(
            f"{self.name} can't be pickled: dlhub has only its address in this process. Make the "
            "kernel from its PrimFunc, or from a library through dlhub.load"
        )


def is_ffi_method(source: object) -> bool:
    """Whether it is a bound method of a tvm-ffi object."""
    return isinstance(source, MethodType) and isinstance(source.__self__, ffi().Object)


def refuse_executable(source: Argument) -> None:
    """Say what to do with the result of `tvm.compile` for a Relax module, if that is `source`."""
    module = getattr(source, "mod", source)  # a `tvm.runtime.Executable` holds one
    if isinstance(module, ffi().Module) and module.kind == "relax.VMExecutable":
        raise ArgumentError(
            "source is a compiled Relax executable, whose signatures are lost. Pass dlhub.model "
            "the IRModule that it was compiled from, or write it with export_library('model.so') "
            "and call the functions of dlhub.load('model.so')"
        )


def _compiled(source: Argument) -> Program:
    tvm_ffi, tvm = ffi(), sys.modules.get("tvm")
    if isinstance(source, str):
        return _Function(source.strip(), _global_function(source.strip()))
    if isinstance(source, tvm_ffi.Function):
        return _Function("kernel", source)
    if is_ffi_method(source):
        return _Function(source.__name__, tvm_ffi.convert(source))
    if any(base.__module__.partition(".")[0] == "tilelang" for base in type(source).__mro__):
        raise ArgumentError(
            f"source must be a TVM function, got TileLang's {type_name(source)}, which is a "
            "function of torch tensors. Use dlhub.bridge(source, 'torch')"
        )
    refuse_executable(source)
    if tvm is not None and isinstance(source, tvm.runtime.Executable):
        source = source.jit()
    if not isinstance(source, tvm_ffi.Module):
        raise ArgumentError(
            "source must be a function of te tensors, a PrimFunc, an IRModule, a compiled function "
            f"or a global function's name, got {type_name(source)}. For a function of arrays use "
            "dlhub.bridge, and for a whole model dlhub.model"
        )
    names = _entry_names(source)
    if len(names) != 1:
        raise ArgumentError(
            f"source must have one entry function, got a module with {names or 'none'}. "
            "Pass source[name]"
        )
    kinds = {module.kind for module in source.imports}
    # Without device code it is a host loop, whatever target it was compiled for.
    devices = (
        {"cuda"} if "cuda" in kinds else {"cpu"} if source.kind == "llvm" and not kinds else None
    )
    return _Function(names[0], source[names[0]], frozenset(devices) if devices else None)


def _entry_names(module: RuntimeModule) -> list[str]:
    if module.implements_function("main"):
        return ["main"]
    symbols = module["get_func_names"]() if module.kind == "llvm" else ()
    return [symbol.removeprefix("__tvm_ffi_") for symbol in symbols]


def _global_function(name: str) -> PackedFunction:
    if (function := ffi().get_global_func(name, allow_missing=True)) is None:
        hint = suggestion(name, ffi().registry.list_global_func_names())
        raise ArgumentError(
            f"there is no global function named {name!r}.{hint} "
            "Import or load what registers it first"
        )
    return function


def checked_signature(signature: object) -> Signature | None:
    if signature is None or isinstance(signature, Signature):
        return signature
    if not isinstance(signature, str):
        raise ArgumentError(
            f"signature must be a str, got {type_name(signature)}. "
            "Write it like 'x: float32[n], out y: float32[n]'"
        )
    return parse_signature(signature)


def checked_outputs(outputs: Argument) -> tuple[str | int, ...] | None:
    if outputs is None:
        return None
    if isinstance(outputs, str):
        outputs = outputs.split(",")
    items = tuple(outputs) if isinstance(outputs, list | tuple | set | range) else (outputs,)
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | int):
            raise ArgumentError(
                f"outputs must hold parameters' names or positions, got {type_name(item)}. "
                "Write it like ['y'] or [1]"
            )
    return tuple(item.strip() if isinstance(item, str) else item for item in items)


def _check_agreement(base: KernelCore, signature: Signature) -> None:
    """What is known of a kernel must not be talked away."""
    if base.signature is None:
        return
    known, given = ([(p.kind, p.access, p.strides) for p in s] for s in (base.signature, signature))
    if known != given:
        raise ArgumentError(
            f"signature must agree with the kernel's own ({base.signature}), got ({signature}). "
            "It may rename parameters and add defaults"
        )


def _declare_outputs(
    name: str, signature: Signature | None, named: tuple[str | int, ...]
) -> dict[str, Argument]:
    if signature is None:
        for item in named:
            if isinstance(item, str) or not 0 <= item < MAX_PARAMETERS:
                raise ArgumentError(
                    f"{name} has no signature, so outputs must hold positions from 0 to "
                    f"{MAX_PARAMETERS - 1}, got {item!r}. Count them from the first argument"
                )
        return {"written": frozenset(named)}
    parameters = list(signature)
    positions = sorted({_array_position(name, signature, item) for item in named})
    returned = tuple(i for i in positions if parameters[i].access is Access.INOUT)
    for i in set(positions) - set(returned):
        parameters[i] = replace(parameters[i], access=Access.OUT)
    return {"signature": Signature(tuple(parameters)), "returned": returned}


def _array_position(name: str, signature: Signature, item: str | int) -> int:
    for position, parameter in enumerate(signature):
        if parameter.kind is Kind.ARRAY and item in (
            parameter.name,
            position,
            position - len(signature),
        ):
            return position
    raise ArgumentError(
        f"outputs must name array parameters of {name}({signature}), got {item!r}. "
        "Use one of their names or positions"
    )
