"""From Relax operators to a VM executable: TVM's pipeline, with what makes its results safe."""

import functools
import re

import tvm
import tvm_ffi
from tvm import ir, relax, te, tirx, topi
from tvm.relax import transform
from tvm.relax.backend import cpu_generic, cuda

from dlhub._base.aliases import RuntimeModule
from dlhub._base.errors import Error
from dlhub._compiler import reductions
from dlhub._compiler.analysis.aliases import Buffer, Expr, IrNode, Stmt, TvmTarget
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.analysis.nodes import operation
from dlhub._compiler.models.progress import Progress
from dlhub._compiler.rewrites import refusal
from dlhub._compiler.schedule import gpu
from dlhub._compiler.targets import compiling

_UNFUSED = {"op_pattern": 8}  # TVM's number for a kernel that it must not look into


def compile_executable(
    name: str, module: tvm.IRModule, entry: str, target: TvmTarget, prefix: str
) -> RuntimeModule:
    """`prefix` keeps its kernels' symbols apart from the others in a library."""
    is_cuda = target.kind.name == "cuda"
    backend = cuda if is_cuda else cpu_generic
    legalizers = {"relax.take": functools.partial(_take, name, checked=not is_cuda)}
    task = f"compiling {name} for {'cuda' if is_cuda else 'cpu'}"
    with Progress(task) as progress, compiling(name, target):
        progress.stage = "lowering operators"
        dispatch = backend.library_dispatch_passes(target)
        module = _apply(module, *dispatch, transform.LegalizeOps(legalizers))
        progress.stage = "folding constants and fusing"
        module = _apply(module, transform.AnnotateTIROpPattern(), transform.FoldConstant())
        module = _apply(module, transform.FuseOps(), transform.FuseTIR())
        module = _apply(module, transform.RewriteDataflowReshape(), transform.DeadCodeElimination())
        module = _with_fresh_results(module, entry)
        kernels = [(v, f) for v, f in module.functions_items() if isinstance(f, tirx.PrimFunc)]
        for count, (variable, function) in enumerate(kernels, 1):
            progress.stage = f"scheduling kernel {count} of {len(kernels)}"
            module[variable] = _scheduled(name, function, target)
        progress.stage = f"generating code for {len(kernels)} kernels"
        module = _apply(module, transform.ToNonDataflow(), transform.RemovePurityChecking())
        module = _apply(module, transform.CallTIRRewrite(), *backend.finalize_passes(target))
        if is_cuda:
            gpu.choose_compiler()
        try:
            return relax.build(_prefixed(module, prefix), target, relax_pipeline=None).mod
        except tvm.error.InternalError as error:
            if lacking := re.search(r"Offending call:\s*R\.([\w.]+)", str(error)):
                raise Error(
                    f"{name}: Relax can't compile the operator relax.{lacking[1]} for these "
                    "operands. Write it with other operators, or give them known shapes"
                ) from error
            raise


def _apply(module: tvm.IRModule, *passes: tvm.transform.Pass) -> tvm.IRModule:
    return tvm.transform.Sequential(list(passes))(module)


def _scheduled(name: str, function: tirx.PrimFunc, target: TvmTarget) -> tirx.PrimFunc:
    if function.attrs.get("tirx.is_host_func"):
        return function
    effects = Effects(function)
    if target.kind.name == "cuda":
        function = gpu.scheduled(name, function, target)
    else:
        function, effects = reductions.allowing_empty(function, effects, ())
    for length in reductions.required_lengths(effects).values():
        function = reductions.refusing_empty(name, function, length)
    return function


def _take(name: str, builder: relax.BlockBuilder, call: ir.Call, *, checked: bool) -> Expr:
    """TVM's lookups check no index, so one bad token would crash the process."""
    (source, indices), axis, mode = call.args, call.attrs.axis, call.attrs.mode
    if mode == "fast" and isinstance(indices, ir.GenericConst):
        mode = "wrap"  # x[-1] arrives as it was written
    elif (
        mode == "fast" and checked and axis is not None and isinstance(indices.ty, relax.TensorType)
    ):
        count = source.ty.shape.values[int(axis)]
        indices = builder.emit_te(_checked_indices, indices, count, name, primfunc_attrs=_UNFUSED)
        mode = "clip"  # the same now, without TVM's warning
    return builder.call_te(topi.take, source, indices, axis, mode=mode)


def _checked_indices(indices: IrNode, count: Expr, name: str) -> Expr:
    message = (
        f"{name}: an index must be from 0 to one less than the length of the table that it looks "
        "up, got one outside that range. Check the token ids or indices"
    )

    def copy(sources: list[Buffer], results: list[Buffer]) -> Stmt:
        axes = [ir.Var("i", size.ty) for size in indices.shape]
        index = sources[0][tuple(axes)]
        wide = index.astype("int64")
        check = refusal(tirx.all(wide >= 0, wide < count), message)
        body = tirx.SeqStmt([check, tirx.BufferStore(results[0], index, axes)])
        for axis, size in reversed(list(zip(axes, indices.shape, strict=True))):
            body = tirx.For(axis, tirx.const(0, size.ty.dtype), size, tirx.ForKind.SERIAL, body)
        return body

    return te.extern([list(indices.shape)], [indices], copy, name="checked", dtype=[indices.dtype])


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
