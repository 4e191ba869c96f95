"""The traced array, which stands for an `ndarray` while a function is traced.

Tensors never change, so a write gives an array a new one. A view holds none of its own: it reads
its parent's through a `Link`, and a write to it becomes a write to the parent.
"""

import importlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dlhub._compiler.ops.shapes import Tensor
from dlhub._compiler.tracing.authors import Unsupported
from dlhub._compiler.tracing.context import arguments_behind
from dlhub.xp._current import context, current_step
from dlhub.xp._dispatch import IMPLEMENTATIONS, Dispatching, lacking
from dlhub.xp._dtypes import DType
from dlhub.xp._numbers import Size, number

_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "choose", "cumprod", "cumsum", "diagonal"),
    *("dot", "max", "mean", "min", "prod", "ravel", "repeat", "round", "searchsorted", "squeeze"),
    *("std", "sum", "swapaxes", "take", "trace", "var", "conj", "conjugate", "nonzero"),
}


class ValuesNeeded(Unsupported):
    """Python or NumPy asks for an array's values."""


@dataclass(frozen=True)
class Link:
    """How a view's tensor follows from its parent's, and the way back."""

    parent: "Array"
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor] | None
    """From the parent's old tensor and the view's new one. A read-only view has none."""
    is_dense: bool = False
    """Whether it is row-major if its parent is."""
    may_be_copy: bool = False
    """Whether NumPy gives a view or a copy, depending on how the parent lies in memory."""


def _in_place(ufunc: np.ufunc) -> Callable[["Array", Any], Any]:
    return lambda x, other: ufunc(x, other) if x.is_scalar else ufunc(x, other, out=(x,))


class Array(Dispatching, NDArrayOperatorsMixin):
    """An array in a function under `dlhub.jit`, with `ndarray`'s operators and methods."""

    def __init__(
        self, tensor: Tensor, dtype: DType, link: Link | None = None, *, is_row_major: bool = False
    ) -> None:
        self._tensor, self.dtype, self._link, self._context = tensor, dtype, link, context()
        self._source = link and link.parent.tensor  # what `_tensor` was read from
        self._is_in_doubt, self._step = False, current_step()
        self.shape: tuple[Size, ...] = tuple(map(number, tensor.shape))
        self.ndim = len(self.shape)
        # NumPy's results follow the layouts of their operands, so few are known to be row-major.
        self.is_row_major: bool = (
            link.is_dense and link.parent.is_row_major if link else is_row_major or self.ndim < 2
        )
        # A result of rank 0 is one of NumPy's scalars, which `+=` doesn't change.
        self.is_scalar = not (self.ndim or link or is_row_major)

    @property
    def tensor(self) -> Tensor:
        """Its values now."""
        if self._context is not context():
            raise Unsupported("it uses an array that another trace made", "Pass it as an argument")
        if self._is_in_doubt:
            raise _doubt()
        self._context.note_read(self)
        if self._link and (source := self._link.parent.tensor) is not self._source:
            if self._link.may_be_copy:
                raise _doubt()
            self._tensor, self._source = self._link.read(source), source
        return self._tensor

    def write(self, tensor: Tensor) -> None:
        """Give it new values, of its shape and dtype."""
        if self._step is not current_step():
            raise Unsupported(
                "a scan's step writes an array from outside it", "Put it in the carry"
            )
        if (link := self._link) is None:
            self._tensor = tensor
            self._context.note_write(self)
        elif link.write is None:
            raise Unsupported("it assigns to a read-only view", "Assign to a .copy() of it")
        elif link.may_be_copy:  # which is no matter unless the parent is read again
            link.parent._owner()._is_in_doubt = True
            self._tensor, self._link = tensor, None
        else:
            link.parent.write(link.write(link.parent.tensor, tensor))

    def _owner(self) -> "Array":
        return self._link.parent._owner() if self._link else self

    def view_by(self, link: Link) -> "Array":
        return Array(link.read(self.tensor), self.dtype, link)

    def described(self) -> str:
        """For a message: its shape, and the arguments that it comes from."""
        names = arguments_behind(self.tensor)
        shape = ", ".join(str(getattr(length, "value", length)) for length in self.shape)
        return f"[{shape}]" + (f" from {' and '.join(names)}" if names else "")

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[Size, ...]:
        if not self.is_row_major:
            raise Unsupported("it needs the layout of a computed array", "Call .copy() first")
        return tuple(math.prod(self.shape[i + 1 :], start=self.itemsize) for i in range(self.ndim))

    def to_device(self, device: None, /, *, stream: None = None) -> "Array":
        if device is not None:
            raise Unsupported("it moves an array to a device", "Move the kernel's arguments")
        return self

    @property
    def device(self) -> None:
        """A kernel runs wherever its arguments are."""

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def flat(self) -> "Flat":
        return Flat(self)

    @property
    def real(self) -> "Array":
        return self

    def astype(self, dtype: Any, **named: Any) -> Any:
        return _called(np.astype, self, dtype, **named)

    def clip(self, min: Any = None, max: Any = None, **named: Any) -> Any:
        return _called(np.clip, self, min, max, **named)

    def copy(self, order: str = "C") -> "Array":
        return Array(self.tensor, self.dtype, is_row_major=order == "C" or self.ndim < 2)

    def fill(self, value: Any) -> None:
        self[...] = value

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def reshape(self, *shape: Any, **named: Any) -> Any:
        return _called(np.reshape, self, shape[0] if len(shape) == 1 else shape, **named)

    def sort(self, *args: Any, **named: Any) -> None:
        self[...] = _called(np.sort, self, *args, **named)

    def transpose(self, *axes: Any) -> Any:
        return _called(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def view(self, dtype: Any) -> Any:
        return IMPLEMENTATIONS[np.ndarray.view](self, dtype)

    def __round__(self, ndigits: int | None = None) -> Any:
        return self.round().astype(int) if ndigits is None else self.round(ndigits)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **named: getattr(np, name)(self, *args, **named)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise lacking(f"ndarray.{name}")

    def __getitem__(self, key: Any) -> Any:
        return IMPLEMENTATIONS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        IMPLEMENTATIONS[operator.setitem](self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (np.divide, np.floor_divide, np.mod))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ipow__, __ilshift__, __irshift__ = map(_in_place, (np.power, np.left_shift, np.right_shift))

    def __imatmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", self, other, out=(self,))

    def _needs_values(self, *_: Any, **__: Any) -> NoReturn:
        context().make_static_if_free_of_data(self.tensor)
        raise ValuesNeeded(
            "Python needs the values of an array, which are known only in a call",
            "Use np.where for a branch or a length that varies, dlhub.xp.scan for a loop, and "
            "NumPy's functions in place of math's",
        )

    __bool__ = __int__ = __float__ = __index__ = __contains__ = item = tolist = _needs_values

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        context().make_static_if_free_of_data(self.tensor)
        raise ValuesNeeded(
            "NumPy needs the values of an array, which are known only in a call",
            "Cast with .astype. Use dlhub.xp.asarray on a list of arrays, or on a NumPy array to "
            "index or assign to",
        )

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return importlib.import_module("dlhub.xp")

    def __copy__(self, *_: Any) -> "Array":
        return self.copy()

    __deepcopy__ = __copy__

    def _stands_for(self) -> type:
        return self.dtype.type if self.is_scalar else np.ndarray

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{self.described()}>"


@dataclass(frozen=True)
class Flat:
    """`x.flat`, which reads copies and writes through in any layout."""

    whole: Array

    def __getitem__(self, key: Any) -> Any:
        return self.whole.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        (elements := self.whole.flatten())[key] = value
        self.whole[...] = elements.reshape(self.whole.shape)

    def __iter__(self) -> Iterator[Any]:
        yield from self.whole.flatten()


def _called(function: Any, x: Array, *args: Any, **named: Any) -> Any:
    return x.__array_function__(function, (), (x, *args), named)


def _doubt() -> Unsupported:
    return Unsupported(
        "it writes to an array and uses a reshape of it, or the reverse, and whether NumPy would "
        "have those share memory depends on the layout",
        "Call .copy() before the reshape to share, or after it not to",
    )
