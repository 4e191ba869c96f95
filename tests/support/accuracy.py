"""Math functions as vector kernels, and their errors against torch's float64."""

import numpy as np
import torch
import tvm
from tvm import te, tirx

import dlhub
from dlhub._libraries import cpu
from support.kernels import named, size

INLINE = ["exp", "exp2", "log", "log2", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"]
# With and without fused multiply-adds. Wider vectors take the same steps.
TARGETS = {"native": "native"} | ({} if cpu.missing(["sse3"]) else {"sse2": "llvm"})
LANES = 16


def applying(function, *, count=1, dtype="float32", lanes=LANES, target="native"):
    """A kernel for 1-d arrays whose length is a multiple of LANES. With one lane it is scalar."""
    shape = (size("n"), LANES)
    inputs = [te.placeholder(shape, dtype, f"x{position}") for position in range(count)]
    output = te.compute(shape, lambda i, j: function(*(x[i, j] for x in inputs)), "y")
    schedule = tvm.s_tir.Schedule(named("apply", [*inputs, output]))
    rows, columns = schedule.get_loops(schedule.get_sblock("y"))
    schedule.parallel(rows)
    if lanes > 1:
        schedule.vectorize(columns)
    kernel = dlhub.kernel(schedule.mod["main"], target=target)
    return lambda *arrays: kernel(*(x.reshape(-1, LANES) for x in arrays)).reshape(-1)


def inline(name, **options):
    return applying(getattr(tirx, name), count=2 if name == "pow" else 1, **options)


def exact(name, *arrays):
    return getattr(torch, name)(*(torch.from_numpy(x).double() for x in arrays)).numpy()


@np.errstate(all="ignore")
def worst_error(got, wanted):
    """In units of the last place. A wrong NaN, infinity or sign of zero is infinitely wrong."""
    rounded, bits = wanted.astype(got.dtype), f"i{got.itemsize}"
    differs = (got.view(bits) != rounded.view(bits)) & ((got == got) | (wanted == wanted))
    got, wanted, rounded = got[differs], wanted[differs], rounded[differs]
    errors = abs(got - wanted) / np.spacing(abs(rounded))
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(wanted))] = np.inf
    return float(errors.max(initial=0.5))


def any_floats(generator, count):
    return generator.integers(2**32, size=count, dtype=np.uint32).view(np.float32)


@np.errstate(all="ignore")
def exponents_for(bases, generator):
    """Exponents that give powers all over float32's range; half of them are integers."""
    exponents = generator.uniform(-155, 130, bases.size) / np.log2(abs(bases))
    exponents[::2] = exponents[::2].round()
    return exponents.astype(np.float32)
