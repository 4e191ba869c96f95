"""Derived gradients with no framework to drive them, so that they can run on TVM's tensors."""

import numpy as np

import dlhub
from dlhub._kernels.kernel import core_of
from dlhub._transforms.derived import relative


def gradients_on_gpu(kernel, arrays, seeds):
    """The gradient of each float array, given those of the kernel's results."""
    core = core_of(kernel.specialize(*arrays) if hasattr(kernel, "specialize") else kernel)
    request = core.contract.whole_gradient()
    derived, wiring = relative(core, request)
    values = [*arrays, *seeds]
    arguments = [
        values[position].shape[axis] if kind == "size" else values[position]
        for kind, position, axis in wiring.sources
    ]
    found = ()
    if derived is not None:
        found = derived(*dlhub.convert(arguments, "tvm", device="cuda"), to="numpy")
    found = dict(zip(wiring.results, found if isinstance(found, tuple) else [found], strict=True))
    return [np.broadcast_to(found.get(i, 0.0), arrays[i].shape) for i in request.inputs]
