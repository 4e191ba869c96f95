"""`convert` as a type checker sees it: one array for a known target gives that target's array.

A container keeps its own type and its other values, so its result stays `Any`.
"""

from collections.abc import Mapping, MutableSequence
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np
import tvm_ffi
from typing_extensions import CapsuleType

from dlhub._base.aliases import Array, DeviceLike, DTypeLike, FrameworkLike, Nested, StreamLike
from dlhub.adapters._types import CupyArray, JaxArray, TorchTensor

class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

_Container: TypeAlias = Mapping[Any, Any] | MutableSequence[Any] | tuple[Any, ...] | _Dataclass
_NumpyArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
_Out = TypeVar("_Out")

class _Options(TypedDict, total=False):
    device: DeviceLike
    copy: bool | None
    readonly: bool
    contiguous: bool | None
    align: int | None
    narrow: bool
    stream: StreamLike
    dtype: DTypeLike

# Containers are told from arrays, and not the other way: mypy gives up on an array whose type has
# an Any in it, as a bare `np.ndarray` has, unless the overloads that it matches spell `x` alike.
@overload
def convert(
    x: _Container, to: FrameworkLike, *, out: None = None, **options: Unpack[_Options]
) -> Nested: ...
@overload
def convert(
    x: Array, to: Literal["numpy", "np"], *, out: None = None, **options: Unpack[_Options]
) -> _NumpyArray: ...
@overload
def convert(
    x: Array, to: Literal["torch", "pytorch"], *, out: None = None, **options: Unpack[_Options]
) -> TorchTensor: ...
@overload
def convert(
    x: Array, to: Literal["jax"], *, out: None = None, **options: Unpack[_Options]
) -> JaxArray: ...
@overload
def convert(
    x: Array, to: Literal["cupy"], *, out: None = None, **options: Unpack[_Options]
) -> CupyArray: ...
@overload
def convert(
    x: Array, to: Literal["tvm", "tvm_ffi"], *, out: None = None, **options: Unpack[_Options]
) -> tvm_ffi.Tensor: ...
@overload
def convert(
    x: Array, to: Literal["dlpack"], *, out: None = None, **options: Unpack[_Options]
) -> CapsuleType: ...
@overload
def convert(
    x: Array, to: _NumpyArray, *, out: None = None, **options: Unpack[_Options]
) -> _NumpyArray: ...
@overload
def convert(
    x: Array, to: TorchTensor, *, out: None = None, **options: Unpack[_Options]
) -> TorchTensor: ...
@overload
def convert(
    x: Array, to: JaxArray, *, out: None = None, **options: Unpack[_Options]
) -> JaxArray: ...
@overload
def convert(
    x: Nested, to: FrameworkLike, *, out: None = None, **options: Unpack[_Options]
) -> Nested: ...
@overload
def convert(x: Nested, to: FrameworkLike, *, out: _Out, **options: Unpack[_Options]) -> _Out: ...
