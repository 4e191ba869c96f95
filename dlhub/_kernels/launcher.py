"""A contract in the form that the native call checks against. native/launcher.cpp reads it."""

from types import EllipsisType
from typing import TypedDict

import numpy as np

from dlhub._arrays.needs import Needs
from dlhub._base.devices import Device, encode_device
from dlhub._base.dtypes import INT, UINT, DType, encode_dtype
from dlhub._base.extension import _native
from dlhub._kernels.contract import Contract, Use
from dlhub._kernels.program import Build
from dlhub._signatures.scalars import SCALAR_TYPES
from dlhub._signatures.signature import ANY_SIZE, Axes, Default, Kind
from dlhub._signatures.sizes import Arithmetic, Size, is_linear

_CONSTANT, _VARIABLE, _LINEAR_VARIABLE = range(3)
_OPERATIONS = {"+": 3, "-": 4, "*": 5, "//": 6, "min": 7, "max": 8}
_INTEGER_TYPES = frozenset(np.dtype(code).type for code in "bhilqBHILQ")
_REAL_TYPES = frozenset({np.float16, np.float32, np.float64})

_native.set_number_types(_INTEGER_TYPES, _REAL_TYPES)


class NativeParameter(TypedDict):
    """One parameter, under the names of `Parameter`'s fields in native/launcher.h."""

    kind: Kind
    access: Use
    name: str
    fallback: Default | EllipsisType  # `...` if it may not be omitted
    on_host: bool
    optional: bool
    returned: bool
    zeroed: bool
    dtype: tuple[int, int, int]
    dtype_variable: int
    size_variable: int
    range: tuple[float, float]
    sizes: list[list[tuple[int, int]]]
    axes_at: int
    axes_variable: int
    needs: Needs


def make_launcher(
    contract: Contract, build: Build, device: Device, *, stages: bool, is_default: bool
) -> object:
    """What the native call checks the arguments against, and then runs, on one device."""
    variables: dict[str, int] = {}
    # With no signature, one parameter past the last written one serves all further arguments.
    count = (
        len(contract.signature)
        if contract.signature is not None
        else max(contract.written or [-1]) + 2
    )
    parameters = [_parameter(contract, position, build, variables) for position in range(count)]
    return _native.make_launcher(
        function=build.function,
        device=encode_device(device),
        parameters=parameters,
        variadic=contract.signature is None,
        generated=build.generated,
        pooled=build.pooled,
        on_runtime=build.on_runtime,
        takes_scratch=build.takes_scratch,
        stages=stages,
        is_default=is_default,
        variable_count=len(variables),
        max_span=2 ** (build.index_bits - 1) - 1,
    )


def _parameter(
    contract: Contract, position: int, build: Build, variables: dict[str, int]
) -> NativeParameter:
    def number(name: str) -> int:
        return -1 if name == ANY_SIZE else variables.setdefault(name, len(variables))

    def postfix(size: Size, whole: Size) -> list[tuple[int, int]]:
        if isinstance(size, Arithmetic):
            operation = (_OPERATIONS[size.operator], 0)
            return [*postfix(size.left, whole), *postfix(size.right, whole), operation]
        if isinstance(size, int):
            return [(_CONSTANT, size)]
        kind = _LINEAR_VARIABLE if is_linear(whole, size) else _VARIABLE
        return [] if size == ANY_SIZE else [(kind, number(size))]

    parameter = contract.parameter(position)
    dtype = parameter.dtype if isinstance(parameter.dtype, DType) else None
    is_size = parameter.kind is Kind.SCALAR and dtype is not None and dtype.code in (INT, UINT)
    shape = (Axes(ANY_SIZE),) if parameter.kind is Kind.ANY else parameter.shape
    runs = [(axis, number(size.name)) for axis, size in enumerate(shape) if isinstance(size, Axes)]
    axes_at, axes_variable = runs[0] if runs else (-1, -1)
    return NativeParameter(
        kind=parameter.kind,
        access=contract.use(position),
        name=parameter.name,
        fallback=parameter.default if parameter.may_be_omitted else ...,
        on_host=parameter.on_host,
        optional=parameter.optional,
        returned=contract.is_returned(position),
        zeroed=contract.is_zeroed(position, build),
        dtype=encode_dtype(dtype) if dtype else (0, 0, 0),
        dtype_variable=number(parameter.dtype) if isinstance(parameter.dtype, str) else -1,
        size_variable=number(parameter.name) if is_size else -1,
        range=SCALAR_TYPES.get(dtype, (0, 0)) if dtype else (0, 0),
        sizes=[postfix(size, size) for size in shape if not isinstance(size, Axes)],
        axes_at=axes_at,
        axes_variable=axes_variable,
        needs=contract.needs(position, build),
    )
