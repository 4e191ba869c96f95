"""From Relax operators to a model's code: TVM's passes, with what makes their results safe."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

import tvm
import tvm_ffi
from tvm import ir, relax, tirx, topi
from tvm.relax import _ffi_api, transform
from tvm.relax.backend import cpu_generic, cuda

from dlhub._arrays.reading import view
from dlhub._base.aliases import RuntimeModule
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.arithmetic.building import as_written
from dlhub._compiler.code import generate
from dlhub._compiler.cpu import pipeline
from dlhub._compiler.cuda import schedule as gpu
from dlhub._compiler.cuda.scans import without_lockstep
from dlhub._compiler.linking import Part
from dlhub._compiler.models import fusing, legalizing
from dlhub._compiler.models.caller import caller, unsupported
from dlhub._compiler.models.entry import Entry
from dlhub._compiler.models.packing import with_packed_weights
from dlhub._compiler.models.progress import Progress
from dlhub._compiler.models.sorting import with_merge_sorts
from dlhub._compiler.targets import compiling
from dlhub._compiler.tir.aliases import Expr, Stmt, TvmTarget
from dlhub._compiler.tir.indices import constant, distinct
from dlhub._compiler.tir.nodes import is_buffer, is_gpu_scheduled, operation
from dlhub._compiler.tir.rewrites import refusal, starting_with
from dlhub._compiler.transforms import checks, reductions
from dlhub._kernels.program import Build

_BUILD = "tirx.build"
_MAX_COUNT_BITS = 56  # so that an array's size in bytes is an int64 too


def compile_function(
    name: str,
    source: Entry,
    target: TvmTarget,
    symbol: str,
    prefix: str,
    *,
    schedule: bool,
    to_link: bool,
) -> tuple[Part, Build]:
    """A static graph as one function, `symbol`. `prefix` starts the symbols of its kernels."""
    outputs = frozenset(range(len(source.signature), len(source.signature) + len(source.results)))
    build = Build(None, generated=True, checks_sizes=True, filled=outputs)
    with _lowered(name, source, target, prefix, schedule=schedule) as module:
        main, weights = caller(name, module, source.symbol, symbol, source.bounds)
        part, build = generate(
            _kernels(module), build, target, schedule=schedule, to_link=to_link, caller=main
        )
    return replace(part, weights=list(map(view, weights))), build


def compile_executable(
    name: str, source: Entry, target: TvmTarget, prefix: str, *, schedule: bool, to_link: bool
) -> Part:
    """Any graph as an executable for the Relax VM."""
    with _lowered(name, source, target, prefix, schedule=schedule) as module:
        module = _apply(_for_the_vm(name, module), *_backend(target).finalize_passes(target))
        # These are the steps of relax.build, which has no way to take another code generator.
        builder = relax.ExecBuilder()
        try:
            kernels = _kernels(_ffi_api.VMCodeGen(builder, _calling_by_symbol(module, prefix)))
        except tvm.error.InternalError as error:
            if lacking := re.search(r"Offending call:\s*R\.([\w.]+)", str(error)):
                raise unsupported(name, f"relax.{lacking[1]}") from error
            raise
        part, _ = generate(kernels, Build(None), target, schedule=schedule, to_link=to_link)
        attributes = dict(module.attrs or {})
        external = attributes.get("external_mods", []), attributes.get("const_name_to_constant", {})
        return replace(part, module=_ffi_api.VMLink(builder, target, part.module, *external))


@contextlib.contextmanager
def _lowered(
    name: str, source: Entry, target: TvmTarget, prefix: str, *, schedule: bool
) -> Iterator[tvm.IRModule]:
    """The graph as allocations and calls of checked kernels. Its code is to be generated within."""
    is_cuda = target.kind.name == "cuda"
    task = f"compiling {name} for {'cuda' if is_cuda else 'cpu'}"
    with Progress(task) as progress, compiling(name, target):
        progress.stage = "lowering operators"
        module = with_merge_sorts(source.module, on_gpu=is_cuda)
        module = without_lockstep(module) if is_cuda else module
        dispatch = _backend(target).library_dispatch_passes(target)
        with as_written():
            module = _apply(module, *dispatch, *legalizing.passes(name))
        progress.stage = "folding constants and fusing"
        module = _folded(name, fusing.with_kinds(module))
        module = fusing.fused(module if is_cuda else _with_lookups_alone(name, module))
        module = _apply(module, transform.RewriteDataflowReshape(), transform.DeadCodeElimination())
        module = _with_fresh_results(module, source.symbol)
        kernels = _kernels(module).functions_items()
        for count, (variable, function) in enumerate(kernels, 1):
            progress.stage = f"scheduling kernel {count} of {len(kernels)}"
            module[variable] = _scheduled(name, function, target)
        if schedule and not is_cuda:
            progress.stage = "packing weights"
            module = with_packed_weights(module)
        progress.stage = f"generating code for {len(kernels)} kernels"
        module = _apply(module, transform.ToNonDataflow(), transform.RemovePurityChecking())
        yield _with_symbols(transform.CallTIRRewrite()(module), prefix)


def _backend(target: TvmTarget) -> ModuleType:
    backend: ModuleType = cuda if target.kind.name == "cuda" else cpu_generic
    return backend


def _kernels(module: tvm.IRModule) -> tvm.IRModule:
    return tvm.IRModule({v: f for v, f in module.functions_items() if isinstance(f, tirx.PrimFunc)})


def _apply(module: tvm.IRModule, *passes: tvm.transform.Pass) -> tvm.IRModule:
    return tvm.transform.Sequential(list(passes))(module)


def _folded(name: str, module: tvm.IRModule) -> tvm.IRModule:
    """Folding runs kernels here. TVM builds them through a hook, which is dlhub's meanwhile."""

    failures: list[BaseException] = []

    def build(function: tirx.PrimFunc, target: TvmTarget) -> RuntimeModule:
        if is_gpu_scheduled(function):
            raise ValueError("it runs only on a GPU")  # TVM then leaves the call as it is
        try:
            safe, first = checks.checked(name, function, sizes=False)
            safe = starting_with(first, reductions.with_starts_first(safe))
            module = tvm.IRModule({safe.attrs["global_symbol"]: safe})
            return pipeline.generate(module, target, schedule=False)
        except BaseException as error:  # TVM would swallow it
            failures.append(error)
            raise

    tvms_own = tvm_ffi.get_global_func(_BUILD)
    tvm_ffi.register_global_func(_BUILD, build, override=True)
    try:
        module = transform.FoldConstant()(module)
    finally:
        tvm_ffi.register_global_func(_BUILD, tvms_own, override=True)
    if failures:
        raise failures[0]
    return module


def _with_lookups_alone(name: str, module: tvm.IRModule) -> tvm.IRModule:
    """Alone, a kernel has its indices as arguments, and checks them before it allocates."""
    for variable, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and not is_gpu_scheduled(function):
            safe, first = checks.checked(name, function, sizes=False)
            if first or not safe.same_as(function):
                module[variable] = fusing.kept_alone(function)
    return module


def _scheduled(name: str, function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc:
    if function.attrs.get("tirx.is_host_func"):
        return function
    if target.kind.name == "cuda":
        function, first = checks.checked_on_gpu(name, function)
        function, effects = gpu.scheduled(name, function, target)
    else:
        function, first = checks.checked(name, function)
        effects = Effects(function := reductions.with_starts_first(function))
    for length in reductions.required_lengths(effects).values():
        function = reductions.refusing_empty(name, function, length)
    return starting_with(first, function)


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


def _with_fresh_results(module: tvm.IRModule, entry: str) -> tvm.IRModule:
    """Copy each result that may be an input, a weight or another result: callers write to them."""
    function, builder = module[entry], relax.BlockBuilder(module)
    values = {b.var: b.value for block in function.body.blocks for b in block.bindings}

    def origin(value: Expr) -> Expr:
        while isinstance(value, ir.Var) and value in values:
            value = values[value]
        if operation(value) == "reshape":
            return origin(value.args[0])
        if isinstance(value, ir.TupleGetItem) and isinstance(
            whole := origin(value.tuple_value), ir.Tuple
        ):
            return origin(whole.fields[value.index])
        return value

    returned, results, seen = function.body.body, [], set()
    builder.begin_scope(list(function.params))
    builder._begin_binding_block()
    for index in range(len(returned.ty.fields)):
        result = builder.emit(relax.TupleGetItem(returned, index))
        source = origin(relax.TupleGetItem(returned, index))
        is_part = isinstance(source, ir.TupleGetItem)
        maker, part = (origin(source.tuple_value), source.index) if is_part else (source, None)
        if operation(maker) != "call_tir" or (maker, part) in seen:
            result = _copy(builder, result)
        seen.add((maker, part))
        results.append(result)
    blocks = [*function.body.blocks, builder._end_block()]
    builder.end_scope()
    module = builder.get().clone()
    body = relax.SeqExpr(blocks, relax.Tuple(results))
    module[entry] = relax.Function(
        function.params, body, returned.ty, function.is_pure, function.attrs
    )
    return transform.Normalize()(module)


def _copy(builder: relax.BlockBuilder, tensor: Expr) -> Expr:
    if not isinstance(tensor.ty.shape, relax.ShapeExpr):
        shape = [ir.Var("size", "int64") for _ in range(tensor.ty.ndim)]
        tensor = builder.match_cast(tensor, relax.TensorType(shape, tensor.ty.dtype))
    return builder.emit_te(topi.identity, tensor)


def _with_symbols(module: tvm.IRModule, prefix: str) -> tvm.IRModule:
    for variable, kernel in _kernels(module).functions_items():
        module[variable] = kernel.with_attr("global_symbol", prefix + variable.name_hint)
    return module


def _calling_by_symbol(module: tvm.IRModule, prefix: str) -> tvm.IRModule:
    """The VM would look for a kernel under its variable's name."""
    kernels = _kernels(module := _with_symbols(module, prefix)).functions

    def renamed(variable: ir.Var) -> Expr:
        return relax.ExternFunc(prefix + variable.name_hint) if variable in kernels else variable

    for variable, function in module.functions_items():
        if variable not in kernels:
            module[variable] = tvm_ffi.structural_map(function, (ir.GlobalVar, renamed))
    return module
