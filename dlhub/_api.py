"""`jit`, `kernel`, `model` and `save`, which join the runtime to the compiler, loaded late."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from dlhub._arrays.registry import framework_named
from dlhub._base.aliases import Argument
from dlhub._base.errors import ArgumentError, require, type_name
from dlhub._base.ffi import ffi
from dlhub._base.options import check_alignment, check_flag
from dlhub._kernels.generic.kernel import GenericKernel
from dlhub._kernels.generic.template import checked_template, is_python_function
from dlhub._kernels.kernel import Kernel
from dlhub._kernels.models.model import Model
from dlhub._kernels.sources import (
    checked_outputs,
    checked_signature,
    is_ffi_method,
    refuse_executable,
    wrap_compiled,
)
from dlhub._libraries.library import checked_path
from dlhub._libraries.saving import check_destination, check_members, replace_file
from dlhub._signatures.signature import Signature

if TYPE_CHECKING:
    from dlhub._compiler.jobs import CompileOptions


@overload
def jit(
    *, signature: str | Signature | None = None, target: Argument = None, copy: bool | None = None
) -> Callable[[Callable[..., Any]], Kernel]: ...


@overload
def jit(
    function: Callable[..., Any],
    *,
    signature: str | Signature | None = None,
    target: Argument = None,
    copy: bool | None = None,
) -> Kernel: ...


def jit(
    function: Callable[..., Any] | None = None,
    *,
    signature: str | Signature | None = None,
    target: Argument = None,
    copy: bool | None = None,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Compile a function that is written as NumPy into a kernel for any framework's arrays.

    Args:
        function: It is traced for each dtype and rank, on stand-ins for its arrays. Without it,
            `jit` returns a decorator.
        signature: The inputs, such as "x: T[n, d], w: T[d]". By default each call says.
        target: What to compile for. By default, the arguments' device.
        copy: False refuses to stage an argument through a copy; True stages without a warning.
    """
    parsed, copy = checked_signature(signature), check_flag("copy", copy)
    if function is None:
        return lambda given: jit(given, signature=parsed, target=target, copy=copy)
    if not is_python_function(function):
        raise ArgumentError(
            f"jit takes a Python function, got {type_name(function)}. Wrap it in one, as in "
            "lambda x: f(x). For a PrimFunc or compiled code, use dlhub.kernel"
        )
    options = _compile_options(target=target)
    from dlhub.xp._tracing import trace

    tracer = functools.partial(trace, options=options, copy=copy)
    return GenericKernel(replace(checked_template(function, parsed, tracer), is_numpy=True))


@overload
def kernel(
    *,
    signature: str | Signature | None = None,
    target: Argument = None,
    align: int | None = None,
    strided: bool = False,
    copy: bool | None = None,
    schedule: bool = True,
) -> Callable[[Argument], Kernel]: ...


@overload
def kernel(
    source: Argument,
    signature: str | Signature | None = None,
    *,
    outputs: Argument = None,
    target: Argument = None,
    align: int | None = None,
    strided: bool = False,
    copy: bool | None = None,
    schedule: bool = True,
) -> Kernel: ...


def kernel(
    source: Argument = ...,
    signature: str | Signature | None = None,
    *,
    outputs: Argument = None,
    target: Argument = None,
    align: int | None = None,
    strided: bool = False,
    copy: bool | None = None,
    schedule: bool = True,
) -> Kernel | Callable[[Argument], Kernel]:
    """Make a TVM function callable, with checks, on arrays of any framework.

    Args:
        source: A Python function from te tensors to te tensors, which is traced for each dtype and
            rank; a PrimFunc or one-function IRModule; or a compiled function, the result of
            `tvm.compile`, another kernel, or a global function's name. Without it, `kernel`
            returns a decorator.
        signature: The parameters, such as "x: f32[n], out y: f32[n]". A PrimFunc has its own. For
            a Python function it lists the inputs only.
        outputs: The written parameters' names or positions, where that can't be told.
        target: What to compile a PrimFunc for. By default, the arguments' device.
        align: The alignment that the function needs, in bytes.
        strided: Whether the function takes any strides.
        copy: False refuses to stage an argument through a copy; True stages without a warning.
        schedule: False compiles a PrimFunc for the CPU exactly as it is written.
    """
    parsed, named = checked_signature(signature), checked_outputs(outputs)
    align, copy = check_alignment(align), check_flag("copy", copy)
    strided = bool(check_flag("strided", strided, optional=False))
    schedule = bool(check_flag("schedule", schedule, optional=False))
    keywords = {"target": target, "align": align, "strided": strided, "schedule": schedule}
    if source is ...:
        return lambda function: kernel(function, parsed, outputs=named, copy=copy, **keywords)
    if is_python_function(source) and not is_ffi_method(source):
        if named is not None:
            raise ArgumentError(
                "outputs is for a function that writes its arguments, got a Python function, whose "
                "results are its outputs. Leave outputs out"
            )
        options = _compile_options(**keywords)
        from dlhub._compiler.tracing import trace

        tracer = functools.partial(trace, options=options, copy=copy)
        return GenericKernel(checked_template(source, parsed, tracer))
    if _is_tir(source):
        options = _compile_options(**keywords)
        from dlhub._compiler.read import read

        ffi()  # or an interrupt while it is read would come back as an error
        program, parsed, returned = read(source, options, signature=parsed, outputs=named)
        return Kernel(program, parsed, returned=returned, copy=copy)
    if option := "target" if target is not None else None if schedule else "schedule":
        raise ArgumentError(
            f"{option} is for a PrimFunc, got a {type_name(source)} that is compiled already. "
            f"Leave {option} out"
        )
    return wrap_compiled(source, parsed, named, align=align, strided=strided, copy=copy)


def model(source: Argument, *, target: Argument = None, schedule: bool = True) -> Model:
    """Make a whole model callable on arrays of any framework. It is compiled on first use.

    Args:
        source: A `torch.export.ExportedProgram`, or a Relax `IRModule` or function. Its weights
            are bound now.
        target: What to compile for. By default, the arguments' device.
        schedule: False compiles its operators for the CPU as plain loops.
    """
    schedule = bool(check_flag("schedule", schedule, optional=False))
    exported = sys.modules.get("torch.export")
    is_torch = exported is not None and isinstance(source, exported.ExportedProgram)
    if not is_torch and not _is_relax(source):
        refuse_executable(source)
        raise ArgumentError(
            f"source must be a torch.export program or a Relax IRModule, got {type_name(source)}. "
            "Export a torch module first: torch.export.export(module, example_arguments)"
        )
    if is_torch:
        framework_named("torch")  # refuses one that is too old
    options = _compile_options(target=target, schedule=schedule)
    from dlhub._compiler.read_model import read_model

    structure = None
    if is_torch:
        from dlhub.adapters._torch._export import import_program

        source, structure = import_program(source)
    return read_model(source, options, structure)


def save(
    path: str | os.PathLike[str],
    kernels: Mapping[str, Kernel | Model],
    *,
    target: Argument = None,
    gradients: bool = False,
) -> None:
    """Write kernels and models as one TVM shared library. A failure leaves the old file whole.

    Args:
        path: The file to write.
        kernels: Each one under its name, which is an identifier that starts with a letter.
        target: What to compile for, or a list with a CPU target and a CUDA one. By default, each
            one's own target, else any CPU of this architecture.
        gradients: Also store each kernel's derived gradient, so that it trains with no compiler.
    """
    gradients = bool(check_flag("gradients", gradients, optional=False))
    file = checked_path(path)
    check_members(kernels)
    check_destination(file)
    require("tvm", "tvm")
    from dlhub._compiler.libraries import compile_library

    replace_file(file, compile_library(kernels, target, gradients=gradients))


def _compile_options(**keywords: Any) -> "CompileOptions":
    """The record that goes with a program from here on. This is what first imports the compiler."""
    require("tvm", "tvm")
    from dlhub._compiler.jobs import CompileOptions

    return CompileOptions.parse(**keywords)


def _is_tir(source: object) -> bool:
    tvm = sys.modules.get("tvm")
    if tvm is None or isinstance(source, getattr(sys.modules.get("tvm.relax"), "Function", ())):
        return False
    return isinstance(source, tvm.ir.BaseFunc | tvm.IRModule)  # which every release of TVM has


def _is_relax(source: object) -> bool:
    tvm, relax = sys.modules.get("tvm"), sys.modules.get("tvm.relax")
    return (tvm is not None and isinstance(source, tvm.IRModule)) or (
        relax is not None and isinstance(source, relax.Function)
    )
