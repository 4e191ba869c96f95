"""Launches kernels that a test writes in CUDA C."""

import ctypes as c

from dlhub._compiler.cuda.toolkits import find_compiler
from stand_in import gpu


class Module:
    """Compiled source, whose kernels are `extern "C"`."""

    def __init__(self, source):
        code = find_compiler().compile(source, "sm_90")
        self.handle = c.c_void_p()
        if gpu.library.cuModuleLoadData(c.byref(self.handle), code.binary):
            gpu.call("cuModuleLoadData", c.byref(self.handle), code.ptx)

    def launch(self, name, blocks, threads, *arguments):
        """Each argument is an address or a 64-bit integer."""
        kernel = gpu.create("cuModuleGetFunction", self.handle, name.encode())
        values = [c.c_int64(argument) for argument in arguments]
        parameters = (c.c_void_p * len(values))(*map(c.addressof, values))
        gpu.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, 0, parameters)


def zeros(nbytes):
    address = gpu.create("cuMemAlloc_v2", nbytes)
    gpu.legacy().queue("cuMemsetD8Async", address, 0, nbytes)
    return address
