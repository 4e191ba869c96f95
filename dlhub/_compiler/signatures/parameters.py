"""The signature that a PrimFunc declares: everything but which buffers it writes."""

import collections

from tvm import ir, tirx

from dlhub._base.dtypes import parse_dtype
from dlhub._base.errors import ArgumentError
from dlhub._compiler.analysis.effects import Effects, has_plain_layout, packed_strides
from dlhub._compiler.analysis.polynomials import Poly
from dlhub._compiler.signatures.names import Names
from dlhub._compiler.tir.aliases import Buffer, IrNode
from dlhub._compiler.tir.nodes import dtype_of, find, is_buffer
from dlhub._signatures.scalars import SCALAR_TYPES
from dlhub._signatures.signature import Kind, Parameter, Strides


def declared_parameters(kernel: str, function: tirx.PrimFunc, effects: Effects) -> list[Parameter]:
    names, layouts = Names(), _Layouts(function, effects)
    for variable in function.params:  # parameters keep their names before sizes do
        names(variable)
    parameters = []
    for position, variable in enumerate(function.params):
        name, dtype = names(variable), parse_dtype(dtype_of(variable))
        if is_buffer(variable) and dtype:
            strides = layouts.of(variable, effects.shapes[position])
            if strides is None:
                raise ArgumentError(
                    f"{kernel}: {name} must be row-major, or have a variable of its own for each "
                    "stride (the last may be 1) and no fixed offset, got a buffer with another "
                    "layout. Declare it in one of those ways"
                )
            shape = tuple(map(names.size, variable.ty.shape))
            parameters.append(Parameter(name, Kind.ARRAY, dtype, shape, strides=strides))
        elif dtype in SCALAR_TYPES:
            parameters.append(Parameter(name, Kind.SCALAR, dtype))
        elif isinstance(variable.ty, ir.PrimType) or is_buffer(variable):
            raise ArgumentError(
                f"{kernel}: {name} must be a buffer of a DLPack dtype, or a bool, an integer or a "
                f"float of 16 to 64 bits, got {dtype_of(variable)}. Change its type"
            )
        else:
            parameters.append(Parameter(name, Kind.ANY))
    return parameters


class _Layouts:
    """Reads each buffer's declared strides as one of the signature language's layouts."""

    def __init__(self, function: tirx.PrimFunc, effects: Effects) -> None:
        self._effects = effects
        buffers = [p.ty for p in function.params if is_buffer(p)]
        fixed = [[p for p in function.params if not is_buffer(p)], *(b.shape for b in buffers)]
        self._fixed = set(find(fixed, ir.Var))
        parts = [part for b in buffers for part in (*b.strides, b.elem_offset)]
        self._uses = collections.Counter(var for part in parts for var in find(part, ir.Var))
        self._packed_values: dict[IrNode, Poly] = {}

    def of(self, buffer: Buffer, shape: tuple[Poly, ...]) -> Strides | None:
        """The most general layout that the buffer is sure to accept."""
        strides, offset = list(buffer.ty.strides), buffer.ty.elem_offset
        starts_at_zero = self._is_open(offset) or not self._effects.size(offset)
        if not starts_at_zero or not has_plain_layout(buffer):
            return None
        if not strides:
            return Strides.PACKED
        if all(self._is_open(s) and self._uses[s] == 1 for s in strides[:-1]):
            if self._is_open(strides[-1]) and self._uses[strides[-1]] == 1:
                return Strides.STRIDED
            if len(strides) > 1 and isinstance(strides[-1], tirx.IntImm) and strides[-1].value == 1:
                return Strides.PITCHED
        for stride, packed in zip(strides, packed_strides(shape), strict=True):
            if self._is_open(stride):
                value = self._packed_values.setdefault(stride, packed)
            else:
                value = self._effects.size(stride)
            if value != packed:
                return None
        return Strides.PACKED

    def _is_open(self, node: IrNode) -> bool:
        """Whether it is a variable that takes whatever the argument has."""
        return isinstance(node, ir.Var) and node not in self._fixed
