"""TVM's passes for a GPU, with the operations on data sealed while they run."""

import ctypes
import functools
import re
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.tirx.build import split_host_device_mods

from dlhub._compiler.arithmetic import sums
from dlhub._compiler.arithmetic.expansion import expanded
from dlhub._compiler.arithmetic.names import released
from dlhub._compiler.arithmetic.sealing import is_float_sum, sealed, with_hidden_divisors
from dlhub._compiler.cuda.accesses import IS_COMPACT
from dlhub._compiler.cuda.instructions import CudaInstructions
from dlhub._compiler.cuda.thread_locals import with_locals_in_launches
from dlhub._compiler.tir.aliases import Expr, TvmTarget
from dlhub._compiler.tir.dtypes import limits
from dlhub._compiler.tir.expressions import constant, index
from dlhub._compiler.tir.nodes import children, dtype_of, has_blocks, is_float, with_children
from dlhub._compiler.tir.rewrites import on_each, through
from dlhub._compiler.transforms.identities import identity

# dlhub converts narrow floats itself.
_LEFT_OUT = [f"tirx.{a}{b}Legalize" for a in ("BF16", "FP8") for b in ("Compute", "Storage")]


def lowered(
    module: tvm.IRModule,
    target: TvmTarget,
    after: Callable[[str, tvm.IRModule], tvm.IRModule] = lambda name, module: module,
) -> tuple[tvm.IRModule, tvm.IRModule]:
    """The host's functions, which are still sealed, and the device's, ready for its generator.

    `after` sees each pass's result. A schedule that is only being tried out shows nothing.
    """
    gpu, of_blocks = CudaInstructions(target), any(map(has_blocks, module.functions.values()))

    def before(function: tirx.PrimFunc) -> tirx.PrimFunc:
        function = with_locals_in_launches(function)
        function = _across_threads(function) if of_blocks else function
        return with_hidden_divisors(gpu.with_printable_vectors(sealed(function, is_float_sum)))

    def on_device(function: tirx.PrimFunc) -> tirx.PrimFunc:
        passes = [tirx.transform.LowerWarpMemory(), tirx.transform.StmtSimplify()]
        # TVM's passes have made arithmetic of their own, as between the threads of a reduction.
        return sums.with_cascaded_sums(sealed(released(through(function, passes)), is_float_sum))

    module = after("cuda.seal", on_each(before)(tirx.transform.BindTarget(target)(module)))
    module = after("cuda.lower", _through_pipeline(module, "s_tir" if of_blocks else "tirx"))
    host, devices = split_host_device_mods(module)
    host = on_each(released)(host)
    device = next(iter(devices.values()), tvm.IRModule({}))
    device = after("cuda.cascade_sums", on_each(on_device)(device))
    device = after("cuda.expand", expanded(device, gpu))
    device = on_each(_with_typed_extremes)(tirx.transform.LowerIntrin()(device))
    return host, after("cuda.lower_intrinsics", device)


def _through_pipeline(module: tvm.IRModule, name: str) -> tvm.IRModule:
    """TVM could take minutes to find that the buffers of dlhub's own schedules can't shrink."""
    lower, _, _ = tirx.get_tir_pipeline(name)
    outer, result = tvm.transform.PassContext.current(), tvm.IRModule({}, attrs=module.attrs)
    module = tirx.transform.AnnotateEntryFunc()(module)
    for is_compact, left_out in ((False, []), (True, ["s_tir.CompactBufferAllocation"])):
        chosen = {
            v: f for v, f in module.functions_items() if (IS_COMPACT in f.attrs) == is_compact
        }
        disabled = [*_LEFT_OUT, "tirx.AnnotateEntryFunc", *left_out]
        with tvm.transform.PassContext(
            outer.opt_level, config=outer.config, disabled_pass=disabled
        ):
            result.update(lower(tvm.IRModule(chosen, attrs=module.attrs)))
    return result


def with_safe_names(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """A kernel whose variables can't hide anything of CUDA's, as one called `min` would."""
    renamed: dict[Expr, Expr] = {}

    def safe(variable: ir.Var) -> Expr:
        if variable not in renamed:
            name = re.sub(r"\W", "_", variable.name, flags=re.ASCII)
            renamed[variable] = ir.Var(f"v_{name}", variable.ty)
        return renamed[variable]

    return tvm_ffi.structural_map(kernel, (ir.Var, safe))


@functools.cache
def register_extrema() -> None:
    """TVM's threads share a maximum or a minimum only if it starts from a finite number."""

    def start(kind: type, terms: list[Expr]) -> list[Expr]:
        return [identity(kind, dtype_of(x)) if is_float(x) else x for x in terms]

    for kind in (tirx.Max, tirx.Min):
        parts = (lambda a, b, kind=kind: [kind(a[0], b[0])], functools.partial(start, kind))
        callbacks = tuple(map(tvm_ffi.convert, parts))
        # TVM lets go of them after Python has ended, so they must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(callbacks))
        tvm_ffi.get_global_func("s_tir.schedule.RegisterReducer")(1, *callbacks)


def _with_typed_extremes(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """In C++ the literal -2147483648 is a long, and CUDA has no `max` of a long and an int."""
    lowest = limits("int32")[0]

    def typed(node: Expr) -> Expr:
        parts = [
            tirx.Cast("int32", index(lowest)) if constant(x) == lowest else x
            for x in children(node)
        ]
        return with_children(node, parts) if dtype_of(node) == "int32" else node

    return tvm_ffi.structural_map(kernel, ((tirx.Min, tirx.Max), typed))


def _across_threads(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Lower the reductions that threads share, while TVM can still see their combiners."""
    register_extrema()
    passes = [s_tir.transform.CanonicalizeLoop(), s_tir.transform.LowerCrossThreadReduction()]
    return through(function, passes)
