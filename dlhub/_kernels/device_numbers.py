"""The 0-d CUDA array that a Python number stands for in a call."""

from dlhub._arrays.needs import Flag
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, mark_ready_on
from dlhub._base.aliases import Array
from dlhub._base.devices import Device, encode_device
from dlhub._base.dtypes import DType, encode_dtype
from dlhub._base.extension import _native
from dlhub._cuda import numbers


def number_on_device(number: Array, device: Device, scope: StreamScope) -> View:
    """A read-only view with the value of NumPy's 0-d `number`, for use on the scope's stream."""
    stream, data = scope.stream(device), number.tobytes()
    if scope.is_capturing(device):
        slot = numbers.constant(data, device)
    else:
        slot = numbers.queue_number(data, stream)
    encodings = encode_dtype(DType(number.dtype.name)), encode_device(device)
    view = _native.describe(slot.address, (), None, *encodings, Flag.READ_ONLY, slot)
    mark_ready_on(view, stream)
    scope.use(view)  # the write is queued, even if the call is then refused
    return view
