"""NumPy, with ml_dtypes for the types that it lacks."""

import sys

import ml_dtypes
import numpy as np

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.capabilities import NativeRoute, Reader, Receiver
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.framework import Framework
from dlhub._arrays.needs import Flag
from dlhub._arrays.protocols import describe_interface
from dlhub._arrays.view import View
from dlhub._base.aliases import Array, Place
from dlhub._base.devices import CPU, encode_device
from dlhub._base.dtypes import SCALARS, DType, encode_dtype
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native

_NUMPY_DTYPES = [
    *map(np.dtype, "?bhilqBHILQefdFD"),
    *(np.dtype(getattr(ml_dtypes, name)) for name in SCALARS if hasattr(ml_dtypes, name)),
]
_DTYPES = {dtype: DType(dtype) for dtype in _NUMPY_DTYPES}
_SUPPORTED = frozenset(_DTYPES.values())
_ROUTE = _native.numpy_route([(dtype, encode_dtype(DType(dtype))) for dtype in _NUMPY_DTYPES])


class NumpyAdapter(Adapter):
    """NumPy's arrays and scalars."""

    name = "numpy"
    layout = "any"
    alignment = 1
    keeps_readonly = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic)

    def wrap(self, view: View) -> Array:
        return _native.wrap(_ROUTE, view)

    def supports(self, dtype: DType) -> bool:
        return dtype in _SUPPORTED


class NumpyReader(Reader):
    """Reads arrays and scalars, and copies those whose bytes DLPack can't describe."""

    def read(self, array: Array, stream: StreamSource) -> View | CopyOnlyArray:
        if _is_masked_type(type(array)) and np.ma.is_masked(array):
            raise ExchangeError(
                "has masked entries, and DLPack can't carry a mask. Pass x.filled(value), or "
                "x.data to ignore the mask"
            )
        plain = np.asarray(array)
        in_native_order = plain.dtype if plain.dtype.isnative else plain.dtype.newbyteorder()
        if (dtype := _DTYPES.get(in_native_order)) is None:
            remedy = "Pass its fields one by one" if plain.dtype.names else "Cast it with astype"
            raise ExchangeError(f"must have a dtype that DLPack has, got {plain.dtype}. {remedy}")
        if isinstance(array, np.generic):
            reason = Reason("a NumPy scalar is a value, not memory", "pass a 0-d array")
            return self._copy_only(plain, dtype, reason, writable=False)
        if view := _native.read(plain, _ROUTE):
            return view
        if not plain.dtype.isnative:
            reason = Reason("its bytes are in the other order", "cast it to the native order once")
        elif any(stride % plain.itemsize for stride in plain.strides):
            reason = Reason("its strides aren't whole elements", "make it contiguous once")
        else:  # this says what is malformed
            return describe_interface(plain.__array_interface__, CPU, plain, dtype)
        return self._copy_only(plain, dtype, reason, writable=plain.flags.writeable)

    def _copy_only(
        self, array: Array, dtype: DType, reason: Reason, *, writable: bool
    ) -> CopyOnlyArray:
        def fetch() -> View:
            view = _native.allocate(array.shape, encode_dtype(dtype), 0, True, False)
            np.copyto(self.adapter.wrap(view), array)
            return view

        def store(view: View) -> None:
            np.copyto(array, self.adapter.wrap(view))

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
            self.adapter.name,
            reason,
            fetch,
            store if writable else None,
            footprint,
        )


class NumpyReceiver(Receiver):
    """The way into NumPy, where ml_dtypes gives each small element a byte."""

    padded = True
    loose_bools = True

    def is_finished(self, array: Array, place: Place) -> bool:
        return isinstance(array, np.ndarray)


def _is_routed(cls: type) -> bool:
    return issubclass(cls, np.ndarray) and not _is_masked_type(cls)


def _is_masked_type(cls: type) -> bool:
    return sys.modules.get("numpy.ma") is not None and issubclass(cls, np.ma.MaskedArray)


_ADAPTER = NumpyAdapter()
FRAMEWORK = Framework(
    _ADAPTER,
    reader=NumpyReader(_ADAPTER),
    receiver=NumpyReceiver(_ADAPTER),
    route=NativeRoute(_ROUTE, reads=_is_routed),
    precedence=1,
    report=lambda: f"{np.__version__}; cpu",
)
