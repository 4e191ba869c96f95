"""The kernels that the transforms are tried on. Each is compiled once."""

import functools

import numpy as np
import torch
import tvm_ffi
from tvm import te

import dlhub
from support import kernels
from support.kernels import named, script, size


def product_function(dtype="float32"):
    n = size("n")
    x, y = (te.placeholder((n,), dtype, name) for name in "xy")
    return named("product", [x, y, te.compute((n,), lambda i: x[i] * y[i], "z")])


@functools.cache
def product(dtype="float32"):
    """Its rule calls the kernel itself, so it has derivatives of every order."""
    kernel = dlhub.kernel(product_function(dtype))
    kernel.defvjp(lambda xy, _, grads: (kernel(grads[0], xy[1]), kernel(grads[0], xy[0])))
    return kernel


@functools.cache
def add():
    """It has no rule."""
    return dlhub.kernel(kernels.add())


@functools.cache
def compiled_add():
    """It has no rule, and no TIR to derive one from."""
    return dlhub.kernel(kernels.compiled(kernels.add()), "x: f32[n], y: f32[n], out z: f32[n]")


@functools.cache
def matmul():
    kernel = dlhub.kernel(kernels.matmul())
    kernel.defvjp(lambda ab, _, g: (kernel(g[0], ab[1].T), kernel(ab[0].T, g[0])))
    return kernel


@functools.cache
def mixed():
    """An output before the inputs, an integer output, integer inputs and a scalar."""
    kernel = dlhub.kernel(
        script("""
@T.prim_func(s_tir=True)
def mixed(y_handle: T.handle, x_handle: T.handle, scale: T.float32, k_handle: T.handle,
          sign_handle: T.handle):
    n = T.int64()
    y = T.match_buffer(y_handle, (n,), "float32")
    x = T.match_buffer(x_handle, (n,), "float32")
    k = T.match_buffer(k_handle, (n,), "int32")
    sign = T.match_buffer(sign_handle, (n,), "int32")
    for i in range(n):
        y[i] = scale * x[i] * T.Cast("float32", k[i])
        sign[i] = T.Cast("int32", x[i] > T.float32(0))
""")
    )

    @kernel.defvjp
    def _(inputs, outputs, grads):
        _, scale, k = inputs
        assert type(scale) is float or scale.shape == ()  # one that is traced
        assert grads[1] is None
        assert len(outputs) == 2
        return grads[0] * scale * k, None, None

    return kernel


@functools.cache
def axpy():
    return dlhub.kernel(kernels.axpy())


@functools.cache
def scale_in_place():
    """x: float32[n], inout y: float32[n], which is returned. The rule needs y's old value."""
    kernel = dlhub.kernel(
        script("""
@T.prim_func(s_tir=True)
def scale_in_place(x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in range(n):
        y[i] = y[i] * x[n - 1 - i]
"""),
        outputs="y",
    )
    kernel.defvjp(lambda xy, _, g: (reverse()(g[0] * xy[1]), g[0] * reverse()(xy[0])))
    return kernel


@functools.cache
def reverse():
    n = size("n")
    x = te.placeholder((n,), name="x")
    return dlhub.kernel(named("reverse", [x, te.compute((n,), lambda i: x[n - 1 - i], "y")]))


@functools.cache
def head():
    """x: float32[n], m: int64, out y: float32[m]"""
    n, m = size("n"), size("m")
    x = te.placeholder((n,), name="x")
    kernel = dlhub.kernel(named("head", [x, m, te.compute((m,), lambda i: x[i], "y")]))

    @kernel.defvjp
    def _(inputs, outputs, grads):
        x, m = inputs
        return torch.nn.functional.pad(grads[0], (0, x.shape[0] - m)), None

    return kernel


@functools.cache
def first_only():
    """It writes one element of its output."""
    function = script("""
@T.prim_func(s_tir=True)
def first_only(x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    y[0] = x[0]
""")
    return dlhub.kernel(function, outputs="y")


@functools.cache
def stranger():
    """Compiled by plain TVM, so it takes owned tensors on 64 bytes."""
    function = kernels.compiled(product_function())
    kernel = dlhub.kernel(function, "x: f32[n], y: f32[n], out z: f32[n]")
    kernel.defvjp(lambda xy, _, grads: (grads[0] * xy[1], grads[0] * xy[0]))
    return kernel


def in_numpy(function, signature=None, **options):
    """A packed function with any body and any signature."""
    return dlhub.kernel(tvm_ffi.convert(dlhub.bridge(function, "numpy")), signature, **options)


def with_rule(rule):
    kernel = dlhub.kernel(add())
    kernel.defvjp(rule)
    return kernel


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


WRONG_RULES = [
    (lambda inputs, outputs, grads: grads, r"must return 2 gradients, for x, y, got 1"),
    (lambda inputs, outputs, grads: None, r"must return 2 gradients, for x, y, got None"),
    (lambda inputs, outputs, grads: (grads[0][:1], None), r"x must get .*\[4\].* got float32\[1\]"),
    (lambda inputs, outputs, grads: (grads[0] > 0, None), r"x must get .*float32.* got bool\[4\]"),
    (lambda inputs, outputs, grads: (1.0, None), r"x must get a gradient .* got float"),
]
