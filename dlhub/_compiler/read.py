"""From a PrimFunc and the options of `dlhub.kernel` to a program and its signature."""

import re
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from dlhub._base.errors import ArgumentError
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.analysis.usage import usage
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.signatures.access import check_access, named_positions, with_access
from dlhub._compiler.signatures.agreement import check_agreement
from dlhub._compiler.signatures.parameters import declared_parameters
from dlhub._compiler.targets import parse_target, refusing_deep_nests
from dlhub._compiler.tir.aliases import Buffer
from dlhub._compiler.tir.nodes import dtype_of, is_gpu_scheduled
from dlhub._compiler.tir_program import TirProgram
from dlhub._compiler.transforms.normal_form import normalized
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.signature import Access, Kind, Parameter, Signature, Strides

_GENERALITY = (Strides.PACKED, Strides.PITCHED, Strides.STRIDED)


def read(
    source: tirx.PrimFunc | tvm.IRModule,
    options: CompileOptions,
    *,
    signature: Signature | None = None,
    outputs: tuple[str | int, ...] | None = None,
) -> tuple[TirProgram, Signature, tuple[int, ...]]:
    """The program, its signature, and the positions of the `inout` buffers that `outputs` names."""
    name, function = _only_function(source)
    if "target" in function.attrs:
        options = replace(options, target=options.target or parse_target(function.attrs["target"]))
        function = function.without_attr("target")
    wanted = options.target
    devices = {"cuda"} if is_gpu_scheduled(function) else {"cpu", "cuda"}
    if wanted and wanted.device not in devices:
        raise ArgumentError(
            f"{name}: its loops are bound to GPU threads, so target must be CUDA, got a CPU. "
            "Pass the function from before it was scheduled"
        )

    with refusing_deep_nests(name):
        function = normalized(name, function)
        effects = Effects(function)
        declared = declared_parameters(name, function, effects)
        usages = [usage(effects, position) for position in range(len(declared))]
    if signature is not None:
        check_agreement(name, signature, declared)
    parameters = list(declared if signature is None else signature)
    named = named_positions(name, parameters, outputs or ())
    strides = {}
    for position, (parameter, use) in enumerate(zip(parameters, usages, strict=True)):
        if signature is None:
            is_named = None if outputs is None else position in named
            parameter = with_access(name, parameter, use, named=is_named)
        else:
            check_access(name, parameter, use, named=position in named)
        may_change = _may_take_strides(function.params[position], position, parameter, effects)
        if options.strided and may_change and not function.params[position].ty.strides:
            parameter = replace(parameter, strides=Strides.STRIDED)
        if _GENERALITY.index(parameter.strides) > _GENERALITY.index(declared[position].strides):
            if not may_change or function.params[position].ty.strides:
                raise ArgumentError(
                    f"{name}: the signature must agree with the TIR's '{declared[position]}', got "
                    f"'{parameter}', whose strides the function can't take. Leave "
                    f"'{parameter.strides}' out"
                )
            strides[position] = parameter.strides
        parameters[position] = parameter

    outs = {i for i, parameter in enumerate(parameters) if parameter.access is Access.OUT}
    program = TirProgram(
        name,
        function,
        options,
        devices=frozenset({wanted.device} if wanted else devices),
        strides=strides,
        filled=frozenset(position for position in outs if usages[position].is_filled),
    )
    # Parsing applies the language's limits, so that a saved signature always loads.
    return program, parse_signature(str(Signature(tuple(parameters)))), tuple(sorted(named - outs))


def _only_function(source: tirx.PrimFunc | tvm.IRModule) -> tuple[str, tirx.PrimFunc]:
    name, function = "kernel", source
    if isinstance(source, tvm.IRModule):
        functions = {variable.name_hint: f for variable, f in source.functions_items()}
        if not all(isinstance(f, tirx.PrimFunc) for f in functions.values()):
            raise ArgumentError(
                "kernel: an IRModule must hold one PrimFunc, got one with Relax functions. "
                "Pass it to dlhub.model"
            )
        if len(functions) != 1:
            raise ArgumentError(
                f"kernel: an IRModule must hold one PrimFunc, got {len(functions)} "
                f"({', '.join(functions)}). Pass one of them, as in module['name']"
            )
        ((name, function),) = functions.items()
    return re.sub(r"\W", "_", function.attrs.get("global_symbol") or name, flags=re.ASCII), function


def _may_take_strides(
    buffer: Buffer, position: int, parameter: Parameter, effects: Effects
) -> bool:
    """Whether the function only ever reaches it through its own indices."""
    return (
        parameter.kind is Kind.ARRAY
        and bool(parameter.shape)
        and tvm_ffi.dtype(dtype_of(buffer)).bits >= 8
        and position not in effects.reshaped | effects.exposed
    )
