"""A kernel call as a function of its arrays alone, which is how torch and JAX transform it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dlhub._arrays.framework import Framework
from dlhub._arrays.layouts import regrouped
from dlhub._arrays.reading import checked_framework, is_traced
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import Argument, Array, Extent, FrameworkLike, Result, StreamLike
from dlhub._base.errors import ArgumentError, naming_errors, type_name
from dlhub._base.options import Options
from dlhub._exchange.convert import convert_tree
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree
from dlhub._kernels.arguments import OMITTED, Invocation, is_loose_array
from dlhub._kernels.contract import Use
from dlhub._kernels.core import KernelCore
from dlhub._kernels.extents import check_extents
from dlhub._kernels.generic.kernel import GenericKernel
from dlhub._kernels.kernel import Kernel, core_of, stand_in_for
from dlhub._kernels.program import Build
from dlhub._kernels.values import check_traced_scalar, checked_value, stands_for_array
from dlhub._signatures.binding import ArrayType, Bindings
from dlhub._signatures.signature import ANY_SIZE, Access, Kind, Parameter

PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_LAST_PREDICTION = "prediction"  # a loop of eager calls asks for the same one again and again


def is_recordable(kernel: Kernel) -> bool:
    """Whether a graph can tell what the kernel gives: it writes or declares results, not both."""
    if isinstance(kernel, GenericKernel):
        return True
    writes = any(parameter.is_written for parameter in kernel.signature or ())
    return kernel.signature is not None and writes != bool(core_of(kernel).program.results)


@dataclass
class TracedCall:
    """One call, without its arrays. Its outputs are the arrays among what the kernel returns."""

    kernel: Kernel
    constants: list[Argument]  # one for each parameter, with None for an array
    positions: list[int]  # those of the arrays
    copy: bool | None = None
    stream: StreamLike = None
    core: KernelCore = field(init=False)

    def __post_init__(self) -> None:
        self.core = core_of(self.kernel)

    @classmethod
    def of(
        cls, kernel: Kernel, invocation: Invocation, symbolic: tuple[type, ...] = ()
    ) -> tuple[TracedCall, list[Array]]:
        """The call and its arrays. Scalars of the `symbolic` types are checked when it runs.

        A float scalar that is traced counts as an array, and so does a number for a 0-d array.
        """
        kernel = stand_in_for(kernel)
        traced = cls(kernel, list(invocation.values), [], invocation.copy, invocation.stream)
        arrays = []
        for position, value in enumerate(invocation.values):
            if value is OMITTED:
                continue
            parameter = traced.core.contract.parameter(position)
            if parameter.kind is Kind.ARRAY:
                is_array = value is not None or not parameter.optional
            elif parameter.is_float_scalar:
                is_array = is_traced(value)
                if is_array:
                    check_traced_scalar(traced.core.name, parameter, value)
            else:
                is_array = parameter.kind is Kind.ANY and is_loose_array(value)
            if is_array:
                if not stands_for_array(parameter, value, symbolic):
                    checked_framework(traced.subject(position), value, parameter.type_text)
                traced.constants[position] = None
                traced.positions.append(position)
                arrays.append(value)
            elif parameter.kind in (Kind.SCALAR, Kind.STR) and not isinstance(value, symbolic):
                traced.constants[position] = checked_value(traced.core.name, parameter, value)
        return traced, arrays

    def subject(self, position: int) -> str:
        """How a message names a parameter, or one of the `results` that follow them."""
        if position < len(self.constants):
            return self.core.subject(position)
        return f"{self.core.name}: {self.results[position - len(self.constants)].name}"

    @property
    def written(self) -> list[int]:
        """The positions of the given arrays that the kernel may write."""
        return [i for i in self.positions if self.core.contract.use(i) is not Use.READ]

    @cached_property
    def returned(self) -> list[int]:
        """The positions of the parameters that the call returns, absent optional ones too."""
        contract = self.core.contract
        return [i for i in range(len(self.constants)) if contract.is_returned(i)]

    @property
    def results(self) -> tuple[Parameter, ...]:
        return self.core.program.results

    @cached_property
    def input_positions(self) -> list[int]:
        signature = self.kernel.signature or ()
        return [i for i, parameter in enumerate(signature) if parameter.access is not Access.OUT]

    @cached_property
    def scalars(self) -> list[int]:
        """The positions of the float scalars that came as arrays."""
        return [i for i in self.positions if self.core.contract.parameter(i).kind is Kind.SCALAR]

    @cached_property
    def given_outputs(self) -> list[int]:
        """The positions of the `out` arrays that the caller gave."""
        return [i for i in self.positions if self.core.contract.use(i) is Use.WRITTEN]

    @cached_property
    def float_outputs(self) -> list[bool]:
        """For each output of a kernel that dlhub compiled, whether it has a derivative."""
        parameters = [*(self.kernel.signature or ()), *self.results]
        return [parameters[i].is_float for i in self.output_positions]

    def with_constants(self, constants: list[Argument]) -> TracedCall:
        traced = object.__new__(TracedCall)
        vars(traced).update(vars(self), constants=constants)  # what is cached still holds
        return traced

    def is_present(self, position: int) -> bool:
        return self.constants[position] is OMITTED or position in self.positions

    def nested_arrays(self) -> list[tuple[int, Array]]:
        """The arrays inside containers, each with its container's position."""
        return [
            (position, leaf)
            for position, value in enumerate(self.constants)
            if type(value) not in PLAIN_TYPES and value is not OMITTED
            for leaf in Tree(self.subject(position), value).leaves
            if is_loose_array(leaf)
        ]

    def values(self, arrays: Sequence[Array]) -> list[Argument]:
        values = list(self.constants)
        for position, array in zip(self.positions, arrays, strict=True):
            values[position] = array
        return values

    def plain_values(self, arrays: Sequence[Array]) -> list[Argument]:
        """The same for arrays that nothing traces any more, with each scalar as its number."""
        values = self.values(arrays)
        for position in self.scalars:
            values[position] = values[position].item()
        return values

    def adopt(self, position: int, array: Array, framework: Framework) -> Array:
        """Another framework's array in the tracing one. A copy, since it is read again later."""
        copy = self.core.copy if self.copy is None else self.copy
        options = Options(copy=copy is not False, readonly=True)
        with StreamScope(self.stream, [framework]) as scope:
            tree = Tree(self.subject(position), array)
            return convert_tree(tree, Target(framework), options, scope, bare_is_array=True)

    def run(self, arrays: Sequence[Array]) -> Result:
        """The plain call, for arrays that nothing traces any more."""
        return self.call(self.plain_values(arrays))

    def call(self, values: list[Argument]) -> Result:
        """Call the kernel with a value for each parameter."""
        inputs = [value for value in values if value is not OMITTED]
        if len(inputs) == len(self.input_positions):
            values = inputs  # the form that the native call takes
        return self.kernel(*values, copy=self.copy, stream=self.stream)

    def flatten(self, result: Result) -> list[Array]:
        items = result if isinstance(result, tuple) else (result,)
        return [item for item in items if item is not None]

    def rebuild(self, outputs: Sequence[Array]) -> Result:
        items = self.with_absent(outputs)
        return items[0] if len(items) == 1 and not self.results else items or None

    def with_absent(self, outputs: Sequence[Array]) -> tuple[Array, ...]:
        if len(outputs) >= len(self.returned):
            return tuple(outputs)
        present = iter(outputs)
        return tuple(next(present) if self.is_present(i) else None for i in self.returned)

    def check_target(
        self, to: FrameworkLike, framework: Framework, device: str | None = None
    ) -> None:
        if to is not None:
            target = resolve_target(to)
            if target.framework is not framework or target.device_name not in (None, device):
                raise ArgumentError(
                    f"{self.core.name}: to must be {framework.name!r} while {framework.name} "
                    f"traces or differentiates the call, got {target.framework.name} "
                    f"{target.device_name or 'arrays'}. Leave it out, and convert the result"
                )

    def check_recordable(self, tracer: str) -> None:
        """Refuse what a compiled graph has no way to say."""
        name = self.core.name
        if self.kernel.signature is None:
            raise ArgumentError(
                f"{name} has no signature, so {tracer} can't tell what it reads and writes. "
                "Add one: dlhub.kernel(function, 'x: f32[n], out y: f32[n]')"
            )
        if not is_recordable(self.kernel):
            raise ArgumentError(
                f"{name} updates an input, which a model can't do under {tracer}. Make it return "
                "the new value, or call it outside the traced function"
                if self.results
                else f"{name} has no out parameter, so {tracer} can't tell what it returns. "
                "Make its result an out parameter, or call it outside the traced function"
            )
        streams = [
            value
            for parameter, value in zip(self.kernel.signature, self.constants, strict=True)
            if parameter.kind is Kind.STREAM
        ]
        if any(stream is not None for stream in (self.stream, *streams)):
            raise ArgumentError(f"{name}: {tracer} chooses the stream, got one. Leave it out")
        for position, _ in self.nested_arrays():
            raise ArgumentError(
                f"{self.subject(position)} must not hold arrays under {tracer}, got a "
                f"{type_name(self.constants[position])} of them. Give each a parameter of its own"
            )

    def predict(
        self, given: Sequence[ArrayType], unknown_size: Callable[[str], Extent]
    ) -> dict[int, ArrayType]:
        """Every array's type as the kernel sees it, by position. `results` follow the parameters.

        `unknown_size(subject)` stands for a size that depends on the values.
        """
        sizes = {type(size) for each in given for size in each.shape}
        values = [each for each in self.constants if each is not OMITTED]
        # To compare symbolic sizes would make a tracer guard on them.
        if self.results or not PLAIN_TYPES.issuperset([*sizes, *map(type, values)]):
            return self._predicted(given, unknown_size)
        key = (*self.positions, None, *(v for v in values if type(v) is not float), *given)
        last = self.core.derived.get(_LAST_PREDICTION)
        if last is None or last[0] != key:
            last = self.core.derived[_LAST_PREDICTION] = key, self._predicted(given, unknown_size)
        return dict(last[1])

    def _predicted(
        self, given: Sequence[ArrayType], unknown_size: Callable[[str], Extent]
    ) -> dict[int, ArrayType]:
        assert self.kernel.signature is not None
        parameters, bindings = list(self.kernel.signature), Bindings(self.core.name)
        for parameter, value in zip(parameters, self.constants, strict=True):
            if parameter.kind is Kind.SCALAR and value is not None:
                bindings.bind_scalar(parameter, value)
        types = dict(zip(self.positions, given, strict=True))
        # Inputs first, so that a mismatch is blamed on the output.
        for position in sorted(types, key=lambda i: parameters[i].access is Access.OUT):
            if parameters[position].kind is Kind.ARRAY:
                type_ = types[position]
                dtype = bindings.bind_array(parameters[position], type_)
                types[position] = ArrayType(dtype, regrouped(type_.shape, type_.dtype, dtype) or ())
        bindings.finish()
        for position, value in enumerate(self.constants):
            if value is OMITTED:
                types[position] = bindings.predict(parameters[position])
        for position, result in enumerate(self.results, len(parameters)):
            fixed = tuple(size for size in result.shape if size != ANY_SIZE)
            type_ = bindings.predict(replace(result, shape=fixed))
            sizes = list(type_.shape)
            for axis in (axis for axis, size in enumerate(result.shape) if size == ANY_SIZE):
                sizes.insert(axis, unknown_size(self.subject(position)))
            types[position] = ArrayType(type_.dtype, tuple(sizes))
        return types

    def check_extents(self, types: dict[int, ArrayType], build: Build) -> bool:
        """Refuse sizes that `build` can't take. False if it would have nothing to write."""
        shapes = {position: type_.shape for position, type_ in types.items()}
        return check_extents(build, self.subject, shapes, {}, self.output_positions)

    @cached_property
    def output_positions(self) -> list[int]:
        """The outputs' keys in what `predict` gives."""
        count = len(self.constants)
        return [*filter(self.is_present, self.returned), *range(count, count + len(self.results))]

    @property
    def result_positions(self) -> list[int]:
        """The outputs', and then those of the arrays that are updated but not returned."""
        outputs = self.output_positions
        return outputs + [position for position in self.written if position not in outputs]

    def as_held(self, type_: ArrayType, framework: Framework) -> ArrayType:
        """An output's type in the lanes in which the framework holds it."""
        with naming_errors(f"{self.core.name}: an output"):
            held_dtype = Target(framework).held_dtype(type_.dtype)
        if (shape := regrouped(type_.shape, type_.dtype, held_dtype)) is None:
            raise ArgumentError(
                f"{self.core.name}: an output is {type_}, which doesn't fill {framework.name}'s "
                f"{held_dtype}. Call it outside the traced function, with to='tvm'"
            )
        return ArrayType(held_dtype, shape)
