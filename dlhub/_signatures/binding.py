"""Checking dtypes and sizes against a signature. Sizes may be a tracer's symbolic integers."""

from collections.abc import Iterator
from dataclasses import dataclass

from dlhub._arrays.layouts import regrouped
from dlhub._base.aliases import Extent
from dlhub._base.dtypes import INT, UINT, DType
from dlhub._base.errors import ArgumentError
from dlhub._base.limits import MAX_RANK
from dlhub._base.text import array_text
from dlhub._signatures.signature import ANY_SIZE, Axes, Parameter, variables_of
from dlhub._signatures.sizes import Arithmetic, Size, evaluate, is_linear, variables


@dataclass(frozen=True)
class ArrayType:
    """An array's dtype and shape, without its memory."""

    dtype: DType
    shape: tuple[Extent, ...]

    def __str__(self) -> str:
        return array_text(self.dtype, self.shape)


class Bindings:
    """What a call's arguments make of the signature's variables, and which argument said so."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._values: dict[str, Extent] = {}
        self._origins: dict[str, str] = {}
        self._arithmetic: list[tuple[Parameter, ArrayType, Arithmetic, Extent]] = []

    def bind_scalar(self, parameter: Parameter, value: Extent) -> None:
        """Scalars go first, so that there is nothing yet to contradict."""
        if isinstance(parameter.dtype, DType) and parameter.dtype.code in (INT, UINT):
            self._values[parameter.name] = value
            self._origins[parameter.name] = f"the argument {parameter.name}"

    def bind_array(self, parameter: Parameter, given: ArrayType) -> DType:
        """Check all but the arithmetic, which waits for `finish`. Gives the kernel's dtype."""
        dtype = parameter.dtype
        if not isinstance(dtype, DType):
            assert dtype is not None
            self._bind(
                dtype, given.dtype, parameter, given, "A call changes no dtype, so cast it first"
            )
            dtype = given.dtype
        if (shape := regrouped(given.shape, given.dtype, dtype)) is None:
            raise self._mismatch(
                parameter, given, f"A call changes no dtype, so cast it to {dtype} first"
            )
        for dimension, size in self._match_axes(parameter, given, shape):
            if isinstance(dimension, Arithmetic):
                self._arithmetic.append((parameter, given, dimension, size))
            elif isinstance(dimension, int):
                if size != dimension:
                    raise self._mismatch(parameter, given)
            else:
                self._bind(
                    dimension.name if isinstance(dimension, Axes) else dimension,
                    size,
                    parameter,
                    given,
                )
        return dtype

    def finish(self) -> None:
        pending = self._arithmetic
        while pending:
            waiting = [entry for entry in pending if not self._settle(*entry)]
            if len(waiting) == len(pending):
                parameter, given, size, _ = waiting[0]
                unknown = " and ".join(self._unknowns(size))
                raise self._mismatch(
                    parameter,
                    given,
                    f"No argument fixes {unknown}: pass the outputs too, or name that size "
                    "plainly in the signature",
                )
            pending = waiting

    def predict(self, parameter: Parameter) -> ArrayType:
        """An output's type."""
        names = [name for name in variables_of(parameter) if name not in self._values]
        if names:
            raise ArgumentError(
                f"{self._kernel}: {parameter.name} must be {self._expected(parameter)}, and no "
                f"input fixes {', '.join(names)}. Allocate it and pass it as out="
            )
        shape: list[Extent] = []
        for dimension in parameter.shape:
            if isinstance(dimension, Axes):
                shape += self._values[dimension.name]
            else:
                shape.append(self._evaluate(dimension))
        if len(shape) > MAX_RANK or any(size is None or size < 0 for size in shape):
            raise ArgumentError(
                f"{self._kernel}: {parameter.name} must be {self._expected(parameter)}, which is "
                f"no shape for these inputs{self._sources(parameter)}. Pass inputs that give it one"
            )
        dtype = parameter.dtype
        return ArrayType(
            dtype if isinstance(dtype, DType) else self._values[str(dtype)], tuple(shape)
        )

    def _match_axes(
        self, parameter: Parameter, given: ArrayType, shape: tuple[Extent, ...]
    ) -> Iterator[tuple[Extent, Extent]]:
        spare = len(shape) - len(parameter.shape)
        has_run = any(isinstance(dimension, Axes) for dimension in parameter.shape)
        if spare < -1 if has_run else spare != 0:
            rank = f"{'at least ' * has_run}{len(parameter.shape) - has_run}"
            raise self._mismatch(parameter, given, f"Reshape it to rank {rank}")
        axis = 0
        for dimension in parameter.shape:
            width = spare + 1 if isinstance(dimension, Axes) else 1
            yield (
                dimension,
                shape[axis : axis + width] if isinstance(dimension, Axes) else shape[axis],
            )
            axis += width

    def _bind(
        self, name: str, value: Extent, parameter: Parameter, given: ArrayType, remedy: str = ""
    ) -> None:
        if name == ANY_SIZE:
            return
        if name not in self._values:
            self._values[name], self._origins[name] = value, f"{parameter.name}: {given}"
        elif self._values[name] != value:
            raise self._mismatch(parameter, given, remedy)

    def _settle(
        self, parameter: Parameter, given: ArrayType, size: Arithmetic, actual: Extent
    ) -> bool:
        unknowns = self._unknowns(size)
        if len(unknowns) == 1 and is_linear(size, name := unknowns[0]):
            offset, one = (self._evaluate(size, **{name: value}) for value in (0, 1))
            if offset is None or one == offset:
                return bool(offset == actual)
            solution = (actual - offset) // (one - offset)
            if solution < 0 or self._evaluate(size, **{name: solution}) != actual:
                raise self._mismatch(
                    parameter, given, f"No whole {name} gives that size: pad or trim it"
                )
            self._bind(name, solution, parameter, given)
        elif unknowns:
            return False
        elif self._evaluate(size) != actual:
            raise self._mismatch(parameter, given)
        return True

    def _unknowns(self, size: Size) -> list[str]:
        return [name for name in variables(size) if name not in self._values]

    def _evaluate(self, size: Size, /, **trial: Extent) -> Extent:
        try:
            return evaluate(size, self._values | trial)
        except ZeroDivisionError:
            return None

    def _mismatch(self, parameter: Parameter, given: ArrayType, remedy: str = "") -> ArgumentError:
        return ArgumentError(
            f"{self._kernel}: {parameter.name} must be {self._expected(parameter)}, got {given}"
            f"{self._sources(parameter)}. {remedy or 'Pass an array of that shape'}"
        )

    def _known(self, parameter: Parameter) -> dict[str, str]:
        """The variables that other arguments have bound, each as "k=64"."""
        return {
            name: f"{name}={self._values[name]}"
            for name in variables_of(parameter)
            if name in self._values and not self._origins[name].startswith(f"{parameter.name}: ")
        }

    def _expected(self, parameter: Parameter) -> str:
        known = self._known(parameter)
        sizes = tuple(
            f"*{known.get(size.name, size.name)}"
            if isinstance(size, Axes)
            else known.get(str(size), size)
            for size in parameter.shape
        )
        return array_text(known.get(str(parameter.dtype), parameter.dtype), sizes)

    def _sources(self, parameter: Parameter) -> str:
        known = self._known(parameter).items()
        sources = "; ".join(f"{text} comes from {self._origins[name]}" for name, text in known)
        return f" ({sources})" if sources else ""
