"""The context of an operator in a model: an intermediate is a kernel, and a primitive Relax's."""

from collections.abc import Callable
from typing import Any, NoReturn

from tvm import relax

from dlhub._base.errors import Error
from dlhub._compiler.models.builder import Builder
from dlhub._compiler.ops import primitives
from dlhub._compiler.ops.context import Context
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Tensor, static
from dlhub._compiler.ops.sizes import condition_text


def _convolution(x: Any, weight: Any, *, stride: Any, dtype: str, **named: Any) -> Any:
    by_rank = {3: relax.op.nn.conv1d, 4: relax.op.nn.conv2d, 5: relax.op.nn.conv3d}
    return by_rank[x.ty.ndim](x, weight, strides=stride, out_dtype=dtype, **named)


def _argsort(keys: Any, *, axis: int, count: Scalar) -> Any:
    """It gives all the indices unless the count is a constant."""
    if not (few := static(count)):
        return relax.op.argsort(keys, axis, dtype="int64")
    return relax.op.topk(keys, few, axis, "indices", largest=False, dtype="int64")


_IN_RELAX: dict[Callable[..., Tensor], Callable[..., Any]] = {
    primitives.reshape: lambda x, shape: relax.op.reshape(x, relax.ShapeExpr(shape)),
    primitives.transpose: relax.op.permute_dims,
    primitives.add: relax.op.add,
    primitives.multiply: relax.op.multiply,
    primitives.argsort: _argsort,
    primitives.matmul: lambda a, b, dtype: relax.op.matmul(a, b, out_dtype=dtype),
    primitives.convolution: _convolution,
}


class GraphContext(Context):
    """One call of an operator in a `Builder`'s graph. Refusals name it by `label`."""

    def __init__(self, builder: Builder, name: str, label: str) -> None:
        super().__init__(builder.sizes, name)
        self.builder, self._label = builder, label

    def check(self, condition: Scalar, needed: str) -> None:
        self.builder.require(
            condition,
            f"model: {self._label} needs {needed}, got sizes for which "
            f"{condition_text(condition)} is false. Pass other sizes, or export it for these",
        )

    def refuse(self, case: str, remedy: str) -> NoReturn:
        raise Error(f"model: {self._label} can't be compiled {case}. {remedy}")

    def store(self, tensor: Tensor) -> Tensor:
        return self.builder.stored(self.name, [tensor])[0]

    def primitive(
        self, definition: Callable[..., Tensor], *tensors: Tensor, **named: Any
    ) -> Tensor:
        return self.builder.tensor(
            _IN_RELAX[definition](*map(self.builder.value, tensors), **named)
        )

    def read(self, tensor: Tensor) -> Scalar:
        return self.builder.read(tensor)
