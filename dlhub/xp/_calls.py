"""How traced arrays and numbers reach a kernel that the function calls, and come back."""

from typing import Any

from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Tensor, static
from dlhub._compiler.tracing.calls import Calls
from dlhub._kernels.arguments import OMITTED
from dlhub.xp._array import Array
from dlhub.xp._current import context
from dlhub.xp._dispatch import Dispatching
from dlhub.xp._numbers import Number
from dlhub.xp._operands import as_array, loaded, stored, writable


class NumpyCalls(Calls):
    is_numpy = True

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Dispatching)

    def lowered(self, value: Any) -> Tensor | Scalar:
        return value.value if isinstance(value, Number) else stored(as_array(value))

    def lifted(self, tensor: Tensor, target: Any) -> Array:
        if target is OMITTED:
            return loaded(tensor)
        writable(target).write(loaded(tensor).tensor)
        return writable(target)

    def make_static(self, *values: Scalar) -> None:
        if symbolic := [each for each in values if static(each) is None]:
            context().make_static(*symbolic)
