"""From Relax operators to a VM executable: TVM's pipeline, with what makes its results safe."""

import functools
import re

import tvm
import tvm_ffi
from tvm import ir, relax, tirx, topi
from tvm.relax import transform
from tvm.relax.backend import cpu_generic, cuda

from dlhub._base.aliases import RuntimeModule
from dlhub._base.errors import Error
from dlhub._compiler import checks, reductions
from dlhub._compiler.analysis.aliases import Expr, Stmt, TvmTarget
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.analysis.indices import constant, distinct
from dlhub._compiler.analysis.nodes import is_buffer, is_gpu_scheduled, operation
from dlhub._compiler.arithmetic.building import as_written
from dlhub._compiler.codegen.executables import generate_executable
from dlhub._compiler.codegen.pipeline import generate
from dlhub._compiler.cuda.scans import without_lockstep
from dlhub._compiler.models import fusing, legalizing
from dlhub._compiler.models.packing import with_packed_weights
from dlhub._compiler.models.progress import Progress
from dlhub._compiler.rewrites import refusal, starting_with
from dlhub._compiler.schedule import gpu
from dlhub._compiler.targets import compiling

_BUILD = "tirx.build"
_MAX_COUNT_BITS = 56  # so that an array's size in bytes is an int64 too


def compile_executable(
    name: str, module: tvm.IRModule, entry: str, target: TvmTarget, prefix: str, *, schedule: bool
) -> RuntimeModule:
    """`prefix` keeps its kernels' symbols apart from the others in a library."""
    is_cuda = target.kind.name == "cuda"
    backend = cuda if is_cuda else cpu_generic
    task = f"compiling {name} for {'cuda' if is_cuda else 'cpu'}"
    with Progress(task) as progress, compiling(name, target):
        progress.stage = "lowering operators"
        module = without_lockstep(module) if is_cuda else module
        dispatch = backend.library_dispatch_passes(target)
        with as_written():
            module = _apply(module, *dispatch, *legalizing.passes(name))
        progress.stage = "folding constants and fusing"
        module = _folded(name, fusing.with_kinds(module))
        module = fusing.fused(module if is_cuda else _with_lookups_alone(name, module))
        module = _apply(module, transform.RewriteDataflowReshape(), transform.DeadCodeElimination())
        module = _with_fresh_results(module, entry)
        kernels = [(v, f) for v, f in module.functions_items() if isinstance(f, tirx.PrimFunc)]
        for count, (variable, function) in enumerate(kernels, 1):
            progress.stage = f"scheduling kernel {count} of {len(kernels)}"
            module[variable] = _scheduled(name, function, target)
        if schedule and not is_cuda:
            progress.stage = "packing weights"
            module = with_packed_weights(module)
        progress.stage = f"generating code for {len(kernels)} kernels"
        module = _apply(module, transform.ToNonDataflow(), transform.RemovePurityChecking())
        module = _apply(module, transform.CallTIRRewrite(), *backend.finalize_passes(target))
        try:
            return generate_executable(_prefixed(module, prefix), target, schedule=schedule)
        except tvm.error.InternalError as error:
            if lacking := re.search(r"Offending call:\s*R\.([\w.]+)", str(error)):
                raise Error(
                    f"{name}: Relax can't compile the operator relax.{lacking[1]} for these "
                    "operands. Write it with other operators, or give them known shapes"
                ) from error
            raise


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
            return generate(module, target, schedule=False)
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
        function, first = checks.checked_on_host(name, function)
        function, effects = gpu.scheduled(name, function, target)
    else:
        function, first = checks.checked(name, function)
        effects = Effects(function := reductions.with_starts_first(function))
    for length in reductions.required_lengths(effects).values():
        function = reductions.refusing_empty(name, function, length)
    return starting_with([*_refusing_uncountable(name, function), *first], function)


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


def _prefixed(module: tvm.IRModule, prefix: str) -> tvm.IRModule:
    functions = dict(module.functions_items())
    symbols = {
        v: prefix + v.name_hint for v, f in functions.items() if isinstance(f, tirx.PrimFunc)
    }

    def renamed(variable: ir.Var) -> Expr:
        return relax.ExternFunc(symbols[variable]) if variable in symbols else variable

    for variable, function in functions.items():
        if variable in symbols:
            module[variable] = function.with_attr("global_symbol", symbols[variable])
        else:
            module[variable] = tvm_ffi.structural_map(function, (ir.GlobalVar, renamed))
    return module
