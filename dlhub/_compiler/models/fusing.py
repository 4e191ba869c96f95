"""Which of a model's kernels become one: TVM decides, by the kind that it gives each."""

import tvm
from tvm import tirx
from tvm.relax import transform

from dlhub._compiler.analysis.indices import same
from dlhub._compiler.analysis.nodes import is_buffer

_KIND = "op_pattern"
_ELEMENTWISE, _BROADCAST, _OPAQUE = 0, 1, 8


def with_kinds(module: tvm.IRModule) -> tvm.IRModule:
    """TVM takes `x[0, i]` for a broadcast even where nothing grows, which prevents fusing."""
    module = transform.AnnotateTIROpPattern()(module)
    for variable, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and function.attrs.get(_KIND) == _BROADCAST:
            *inputs, output = (p.ty.shape for p in function.params if is_buffer(p))
            if any(same(shape, output) for shape in inputs):
                module[variable] = function.with_attr(_KIND, _ELEMENTWISE)
    return module


def kept_alone(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return function.with_attr(_KIND, _OPAQUE)


def fused(module: tvm.IRModule) -> tvm.IRModule:
    return transform.FuseTIR()(transform.FuseOps()(module))
