"""The scenarios' kernels. Each is compiled once, by TVM's CUDA code generator."""

import ctypes as c

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te

import dlhub
from dlhub._compiler.cuda.device_code import compiling_for_tvm, keep_loaded
from dlhub._compiler.targets import parse_target
from dlhub._kernels.kernel import core_of
from dlhub._kernels.runtime import load_cuda_runtime
from support import kernels
from support.dlpack import new_capsule


def two_passes():
    """y = 2 * x reversed, through scratch memory."""
    n = kernels.size("n")
    x = te.placeholder((n,), name="x")
    scratch = te.compute((n,), lambda i: x[i] * 2, "scratch")
    y = te.compute((n,), lambda i: scratch[n - 1 - i], "y")
    function = kernels.named("two_passes", [x, y])
    schedule = tvm.s_tir.Schedule(function)
    for name in ("scratch", "y"):
        schedule.bind(*schedule.get_loops(schedule.get_sblock(name)), "blockIdx.x")
    return schedule.mod["main"]


def chain():
    """A Relax model, y = 3 * x + 1, with a weight and intermediates."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8,), "float32"))
    with builder.function("main", [x]):  # outside a dataflow block, nothing is fused
        doubled = builder.emit(relax.op.add(x, x))
        tripled = builder.emit(relax.op.add(doubled, x))
        y = builder.emit(relax.op.add(tripled, relax.const(np.ones(8, np.float32))))
        builder.emit_func_output(y)
    return builder.get()


model = dlhub.model(chain())
add = dlhub.kernel(kernels.add())
copy2d = dlhub.kernel(kernels.identity("float32", 2))
with_scratch = dlhub.kernel(two_passes())
axpy = dlhub.kernel(
    kernels.script("""
@T.prim_func(s_tir=True)
def axpy(alpha: T.float32, x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in T.thread_binding(n, "blockIdx.x"):
        y[i] = y[i] + alpha * x[i]
""")
)


def compiled_add(device=0):
    """The bare function, as a stranger would hand it over."""
    return core_of(add).build_for(dlhub.Device("cuda", device)).function


def built_by_tvm(function):
    target = parse_target("cuda").for_gpu("sm_90")
    load_cuda_runtime()
    with compiling_for_tvm(target):
        return keep_loaded(tvm.tirx.build(function, target))


# Its scratch memory comes from TVM's pool, which ignores streams.
pooled = dlhub.kernel(built_by_tvm(two_passes())["two_passes"], "x: f32[n], out y: f32[n]")
tvm_ffi.register_global_func("stand_in.nothing", lambda: None, override=True)
calling_back = dlhub.kernel(
    kernels.script("""
@T.prim_func(s_tir=True)
def calling_back(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    T.call_packed("stand_in.nothing")
    for i in T.thread_binding(8, "threadIdx.x"):
        y[i] = x[i]
""")
)


def from_python(function, signature=None, **options):
    return dlhub.kernel(tvm_ffi.convert(function), signature, **options)


def allocate_like(tensor):
    """As a C++ function does, from TVM's environment."""
    made, made_by = c.c_void_p(), c.PyDLL(tvm_ffi.LIB._name)
    prototype = c.c_void_p(dlhub._native.dltensor_address(tensor))
    assert made_by.TVMFFIEnvTensorAlloc(prototype, c.byref(made)) == 0
    managed = c.c_void_p()
    made_by.TVMFFITensorToDLPackVersioned(made, c.byref(managed))
    made_by.TVMFFIObjectDecRef(made)
    return tvm_ffi.from_dlpack(new_capsule(managed, b"dltensor_versioned", None))
