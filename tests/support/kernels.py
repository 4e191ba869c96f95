"""Real TVM functions. Each call gives a new PrimFunc."""

import tvm
from tvm import relax, te
from tvm.script import tirx as T


def size(name):
    return te.var(name, "int64")


def add(dtype="float32"):
    """x: dtype[n], y: dtype[n], out z: dtype[n]"""
    n = size("n")
    x, y = (te.placeholder((n,), dtype, name) for name in "xy")
    return named("add", [x, y, te.compute((n,), lambda i: x[i] + y[i], "z")])


def matmul(dtype="float32", total="float32"):
    """a: dtype[m, k], b: dtype[k, n], out c: total[m, n]"""
    m, k, n = map(size, "mkn")
    a, b = te.placeholder((m, k), dtype, "a"), te.placeholder((k, n), dtype, "b")
    r = te.reduce_axis((0, k))
    c = te.compute(
        (m, n), lambda i, j: te.sum(a[i, r].astype(total) * b[r, j].astype(total), r), "c"
    )
    return named("matmul", [a, b, c])


def identity(dtype, rank):
    """x: dtype[...], out y: dtype[...]"""
    shape = [size(f"n{axis}") for axis in range(rank)]
    x = te.placeholder(shape, dtype, "x")
    return named("identity", [x, te.compute(shape, lambda *index: x[index], "y")])


def axpy():
    """alpha: float32, x: float32[n], inout y: float32[n]"""
    return script("""
@T.prim_func(s_tir=True)
def axpy(alpha: T.float32, x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in range(n):
        y[i] = y[i] + alpha * x[i]
""")


def cumsum_model(shape):
    """A Relax module that sums along the last axis."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.cumsum(x, axis=-1)))
    return builder.get()


def named(name, tensors):
    return te.create_prim_func(tensors).with_attr("global_symbol", name)


def script(source):
    return tvm.script.from_source(source, {"T": T})


def compiled(func):
    """As plain TVM compiles it: for 64-byte alignment, and with no signature."""
    return tvm.compile(func, "llvm")[func.attrs["global_symbol"]]


def each(function):
    """A function of te tensors that applies `function` to their elements."""
    return lambda *xs: te.compute(xs[0].shape, lambda *i: function(*(x[i] for x in xs)))
