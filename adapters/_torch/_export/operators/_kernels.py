"""dlhub's own operator: a kernel's TIR becomes one of the model's functions."""

from tvm import tirx

from dlhub._compiler.models.embedding import embedded
from dlhub._compiler.tir_program import TirProgram
from dlhub._signatures.signature import Kind
from dlhub._transforms.traced_call import TracedCall
from dlhub.adapters._torch import _operators
from dlhub.adapters._torch._export._operation import Operation, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast
from dlhub.adapters._torch._export._shapes import Tensor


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
        op.cast(tensor, _dtype(traced, position)) if position in traced.scalars else tensor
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
    return tirx.const(value, dtype) if isinstance(value, int | float) else cast(value, dtype)
