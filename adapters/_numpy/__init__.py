"""NumPy, with ml_dtypes for the types that it lacks."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from dlhub import _native
from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.needs import Flag
from dlhub._arrays.protocols import describe_interface
from dlhub._arrays.view import View
from dlhub._base.devices import CPU, encode_device
from dlhub._base.dtypes import SCALARS, DType, encode_dtype
from dlhub._base.errors import ExchangeError

_NUMPY_DTYPES = [
    *map(np.dtype, "?bhilqBHILQefdFD"),
    *(np.dtype(getattr(ml_dtypes, name)) for name in SCALARS if hasattr(ml_dtypes, name)),
]
_DTYPES = {dtype: DType(dtype) for dtype in _NUMPY_DTYPES}
_SUPPORTED = frozenset(_DTYPES.values())


class NumpyAdapter(Adapter):
    name = "numpy"
    layout = "any"
    alignment = 1
    keeps_readonly = True
    _precedence = 1
    _padded = True
    _route = _native.numpy_route([(dtype, encode_dtype(DType(dtype))) for dtype in _NUMPY_DTYPES])

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic)

    def wrap(self, view: View) -> Any:
        return _native.wrap(self._route, view)

    def supports(self, dtype: DType) -> bool:
        return dtype in _SUPPORTED

    def _routes(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray) and not _is_masked_type(cls)

    def _is_finished(self, array: Any, place: Any) -> bool:
        return isinstance(array, np.ndarray)

    def _report(self) -> str:
        return f"{np.__version__}; cpu"

    def _read(self, array: Any, stream: StreamSource) -> View | CopyOnlyArray:
        if _is_masked_type(type(array)) and np.ma.is_masked(array):
            raise ExchangeError(
                "has masked entries, and DLPack can't carry a mask. Pass x.filled(value), or "
                "x.data to ignore the mask"
            )
        plain = np.asarray(array)
        if (
            dtype := _DTYPES.get(
                plain.dtype if plain.dtype.isnative else plain.dtype.newbyteorder()
            )
        ) is None:
            remedy = "Pass its fields one by one" if plain.dtype.names else "Cast it with astype"
            raise ExchangeError(f"must have a dtype that DLPack has, got {plain.dtype}. {remedy}")
        if isinstance(array, np.generic):
            reason = Reason("a NumPy scalar is a value, not memory", "pass a 0-d array")
            return self._indirect(plain, dtype, reason, writable=False)
        if view := _native.read(plain, self._route):
            return view
        if not plain.dtype.isnative:
            reason = Reason("its bytes are in the other order", "cast it to the native order once")
        elif any(stride % plain.itemsize for stride in plain.strides):
            reason = Reason("its strides aren't whole elements", "make it contiguous once")
        else:
            return describe_interface(
                plain.__array_interface__, CPU, plain, dtype
            )  # says what is malformed
        return self._indirect(plain, dtype, reason, writable=plain.flags.writeable)

    def _indirect(
        self, array: Any, dtype: DType, reason: Reason, *, writable: bool
    ) -> CopyOnlyArray:
        def fetch() -> View:
            view = _native.allocate(array.shape, encode_dtype(dtype), 0, True, False)
            np.copyto(self.wrap(view), array)
            return view

        def store(view: View) -> None:
            np.copyto(array, self.wrap(view))

        footprint = _native.describe(
            array.ctypes.data,
            (*array.shape, array.itemsize),
            (*array.strides, 1),
            encode_dtype(DType("uint8")),
            encode_device(CPU),
            Flag.READ_ONLY,
            array,
        )
        return CopyOnlyArray(
            array.shape,
            dtype,
            CPU,
            self.name,
            reason,
            fetch,
            store if writable else None,
            footprint,
        )


def _is_masked_type(cls: type) -> bool:
    return "numpy.ma" in sys.modules and issubclass(cls, np.ma.MaskedArray)


ADAPTER = NumpyAdapter()
