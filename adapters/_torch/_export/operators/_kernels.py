"""dlhub's own operator: a kernel's TIR becomes one of the model's functions."""

from dlhub._compiler.models.embedding import embedded
from dlhub._compiler.ops.elementwise import astype
from dlhub._compiler.ops.scalars import Scalar, constant
from dlhub._compiler.ops.shapes import Tensor
from dlhub._compiler.tir_program import TirProgram
from dlhub._signatures.signature import Kind
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch import _operators
from dlhub.adapters._torch._export._operation import Operation, translates
from dlhub.adapters._torch._export._promotion import torch_cast


@translates(_operators.CALL)
def call(op: Operation, site: str, integers: list[Scalar], tensors: list[Tensor]) -> list[Tensor]:
    traced = _operators.decode(site, integers)
    program, results = traced.core.program, traced.result_positions
    if not isinstance(program, TirProgram):
        op.refuse(
            f"for {program.name}, which is compiled already",
            "Make that kernel from its source in this process, or leave its call in torch",
        )
    arrays = [
        astype(op, tensor, _dtype(traced, position)) if position in traced.scalars else tensor
        for position, tensor in zip(traced.positions, tensors, strict=True)
    ]
    scalars = [
        _scalar(traced.constants[position], _dtype(traced, position))
        for position, parameter in enumerate(traced.core.signature or ())
        if parameter.kind is Kind.SCALAR and position not in traced.positions
    ]
    function = embedded(program.function, traced.positions, results, program.filled)
    types = [(op.shape_of(i), op.dtype_of(i)) for i in range(len(results))]
    return op.builder.call(op.builder.adopt(program.name, function), arrays, scalars, types)


def _dtype(traced: TracedCall, position: int) -> str:
    return str(traced.core.contract.parameter(position).dtype)


def _scalar(value: Scalar, dtype: str) -> Scalar:
    return constant(value, dtype) if isinstance(value, int | float) else torch_cast(value, dtype)
