"""What is done to every program as it is read, so that all that follows sees what it means."""

from tvm import ir, tirx

from dlhub._base.errors import ArgumentError
from dlhub._compiler.arithmetic.sealing import protected
from dlhub._compiler.tir.dtypes import bits_of, is_narrow_float, lanes_of
from dlhub._compiler.tir.nodes import dtype_of, find, operation
from dlhub._compiler.transforms import reductions
from dlhub._compiler.transforms.choices import with_bisected_choices
from dlhub._compiler.transforms.identities import with_identities
from dlhub._compiler.transforms.rescaling import with_rescaling_undone
from dlhub._compiler.transforms.widening import with_float32_totals


def normalized(name: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
    _check_types(name, function)
    function = with_rescaling_undone(with_identities(with_bisected_choices(function)))
    return protected(reductions.with_irregular_starts_first(with_float32_totals(function)))


def _check_types(name: str, function: tirx.PrimFunc) -> None:
    """Refuse what TVM would compile, to the wrong values."""
    values = find(function.body, ir.TensorLoad, tirx.Cast)
    values += [store.value for store in find(function.body, tirx.BufferStore)]
    for dtype in dict.fromkeys(filter(None, map(dtype_of, values))):
        if bits_of(dtype) * lanes_of(dtype) < 8:
            raise ArgumentError(
                f"{name}: the elements that it computes with must have at least 8 bits, got "
                f"{dtype}. Pass the packed bytes as uint8, and take them apart with >> and &"
            )
    for call in find(function.body, ir.Call):
        if operation(call) == "nextafter" and is_narrow_float(dtype_of(call)):
            raise ArgumentError(
                f"{name}: nextafter takes float32 or float64, got {dtype_of(call)}. "
                "Step the number's bits instead, with reinterpret"
            )
