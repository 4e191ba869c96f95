"""The plan of a kernel call: made whole, so that a refusal writes nothing, and then run."""

from __future__ import annotations

import contextlib
import ctypes
import warnings
from dataclasses import replace

from dlhub._arrays.copy_only import Reason
from dlhub._arrays.memory import allocate
from dlhub._arrays.needs import Needs
from dlhub._arrays.overlaps import find_overlaps
from dlhub._arrays.reading import checked_framework, read
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, byte_span, claim, item_bits
from dlhub._base import copy_log
from dlhub._base.aliases import Argument, Array, FrameworkLike, Result, StreamLike
from dlhub._base.devices import CPU, Device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError, CopyWarning, ExchangeError, naming_errors
from dlhub._base.extension import _native
from dlhub._base.text import byte_size
from dlhub._cuda.launch import launching, uncapturable
from dlhub._exchange.plan import record
from dlhub._exchange.report import Plan
from dlhub._exchange.saved_writes import reporting_writes
from dlhub._exchange.targets import Target, resolve_target
from dlhub._exchange.trees import Tree
from dlhub._kernels.arguments import OMITTED, Invocation, arrays_in, is_loose_array
from dlhub._kernels.contract import Use
from dlhub._kernels.device_numbers import number_on_device
from dlhub._kernels.extents import check_extents
from dlhub._kernels.operand import Operand
from dlhub._kernels.results import Output, convert_result
from dlhub._kernels.values import as_packed, checked_value, number_as_array, stands_for_array
from dlhub._signatures.binding import ArrayType, Bindings
from dlhub._signatures.signature import Kind

_QUIET_STAGING_BYTES = 16 << 20


class Call:
    """One kernel call on the Python path. Making it checks and plans; `run` carries that out."""

    def __init__(self, invocation: Invocation) -> None:
        core = self._core = invocation.core
        self._contract, self._values = core.contract, list(invocation.values)
        self._copy = core.copy if invocation.copy is None else invocation.copy
        self._arrays = list(arrays_in(invocation))
        frameworks = [framework for _, framework in self._arrays]
        self._scope = StreamScope(
            self._requested_stream(invocation.stream), frameworks, launches=True
        )
        self._operands: list[Operand] = []
        self._numbers: set[int] = set()  # the positions of the 0-d arrays that came as numbers
        self._trees: dict[int, Tree] = {}
        with self._scope:
            self._plan(invocation)

    def _plan(self, invocation: Invocation) -> None:
        core = self._core
        bindings = Bindings(core.name)
        self._read_arguments(bindings)
        bindings.finish()
        self.device = self._choose_device()
        self._target = self._choose_target(invocation.to)
        self._scope.involve(self._target.framework)
        omitted = [i for i, value in enumerate(self._values) if value is OMITTED]
        types = {i: bindings.predict(self._contract.parameter(i)) for i in omitted}
        build = self._build = core.build_for(self.device, self._scope)
        if build.on_runtime and self.device != CPU and self._scope.is_capturing(self.device):
            raise uncapturable(core.name)
        self._outputs = {i: self._plan_output(i, type_) for i, type_ in types.items()}
        self._plan_operands()
        self._has_work = self._check_extents()

    def _naming_errors(self, name: str) -> contextlib.AbstractContextManager[None]:
        return naming_errors(f"{self._core.name}: {name}")

    def _requested_stream(self, stream: StreamLike) -> StreamLike:
        given = [
            value
            for position, value in enumerate(self._values)
            if self._contract.parameter(position).kind is Kind.STREAM and value is not None
        ]
        return stream if stream is not None else next(iter(given), None)

    def _read_arguments(self, bindings: Bindings) -> None:
        name, values = self._core.name, self._values
        if missing := sorted(i for i in self._contract.written or () if i >= len(values)):
            raise ArgumentError(
                f"{name} writes argument {missing[-1]}, got only {len(values)}. "
                "Pass its outputs too"
            )
        parameters = [self._contract.parameter(position) for position in range(len(values))]
        for position, parameter in enumerate(parameters):
            if parameter.kind in (Kind.SCALAR, Kind.STR):
                value = checked_value(name, parameter, values[position])
                if value is not None:
                    bindings.bind_scalar(parameter, value)
                values[position] = as_packed(value)
        # Inputs first, so that a mismatch is blamed on the output.
        for position in sorted(
            range(len(values)), key=lambda i: self._contract.use(i) is Use.WRITTEN
        ):
            parameter, value = parameters[position], values[position]
            if parameter.kind is Kind.ANY:
                tree = self._trees[position] = Tree(parameter.name, value)
                for leaf_name, leaf in zip(tree.names(), tree.leaves, strict=True):
                    if is_loose_array(leaf):
                        self._read_array(leaf_name, position, leaf, "an array")
            elif parameter.kind is Kind.ARRAY and value is not OMITTED:
                if value is None and parameter.optional:
                    continue
                if stands_for_array(parameter, value):
                    value = self._array_of(position)
                operand = self._read_array(parameter.name, position, value, parameter.type_text)
                if isinstance(parameter.dtype, DType):
                    operand.widen_to(parameter.dtype, self._scope)
                given = ArrayType(operand.source.dtype, operand.source.shape)
                operand.dtype = bindings.bind_array(parameter, given)
        self._operands.sort(key=lambda operand: operand.position)

    def _array_of(self, position: int) -> Array:
        """The 0-d array that a number stands for, on the device of the other arrays."""
        self._numbers.add(position)
        array = number_as_array(self._core, self._values, position)
        parameter = self._contract.parameter(position)
        with self._naming_errors(parameter.name):
            devices = (read(*each, self._scope).device for each in self._arrays)
            device = next((each for each in devices if each != CPU), None)
            if device is None or parameter.on_host:
                return array
            return number_on_device(array, device, self._scope)

    def _read_array(self, name: str, position: int, array: Array, expected: str) -> Operand:
        framework = checked_framework(f"{self._core.name}: {name}", array, expected)
        with self._naming_errors(name):
            source = read(array, framework, self._scope)
        use = self._contract.use(position)
        self._operands.append(Operand(array, framework, source, name, position, use, source.dtype))
        return self._operands[-1]

    def _choose_device(self) -> Device:
        placed = []
        for operand in self._operands:
            parameter, device = self._contract.parameter(operand.position), operand.source.device
            if parameter.on_host and device != CPU:
                raise ExchangeError(
                    f"{self._core.name}: {operand.name} must be on cpu, got one on {device}. "
                    "Move it with dlhub.convert(..., device='cpu')"
                )
            if not parameter.on_host and (parameter.kind is Kind.ARRAY or device != CPU):
                placed.append(operand)
        for operand in placed:
            if (device := operand.source.device) != (first := placed[0].source.device):
                raise ExchangeError(
                    f"{self._core.name}: {operand.name} must be on {first} like "
                    f"{placed[0].name}, got one on {device}. Move one of them with "
                    "dlhub.convert(..., device=...)"
                )
        if placed:
            return placed[0].source.device
        return CPU if self._trees and self._operands else self._core.default_device

    def _choose_target(self, to: FrameworkLike) -> Target:
        if to is not None:
            return resolve_target(to)
        present = [operand for operand in self._operands if operand.source.device == self.device]
        present = [operand for operand in present if operand.position not in self._numbers]
        first = max(present, key=lambda operand: operand.framework.precedence, default=None)
        if first is None and self.device == CPU:
            return Target(framework_named("numpy"))
        if first is None or not first.framework.has_arrays:
            return Target(framework_named("tvm"))
        return Target.like(first.framework, first.array)

    def _plan_output(self, position: int, type_: ArrayType) -> Output:
        parameter, build = self._contract.parameter(position), self._build
        shapes = (operand.source.shape for operand in self._operands)
        with self._naming_errors(parameter.name):
            return Output(
                parameter.name,
                type_,
                CPU if parameter.on_host else self.device,
                self._contract.needs(position, build),
                self._target,
                zeroed=self._contract.is_zeroed(position, build, shapes),
            )

    def _plan_operands(self) -> None:
        for operand in self._operands:
            position = operand.position
            is_immutable = operand.framework.reader.immutable
            operand.is_replaced = is_immutable and self._contract.is_replaceable(position)
            operand.is_filled = position in self._build.filled
            with self._naming_errors(operand.name):
                operand.make_plan(self._contract.needs(position, self._build))
        self._separate()
        for operand in self._operands:
            if operand.plan.copies and self._copy is False:
                with self._naming_errors(operand.name):
                    raise operand.plan.refusal()

    def _separate(self) -> None:
        """Refuse outputs that overlap, and stage each input that an output overlaps."""
        operands = self._operands
        views = [operand.footprint for operand in operands]
        written = [
            i
            for i, operand in enumerate(operands)
            if operand.use in (Use.WRITTEN, Use.UPDATED) and not operand.is_replaced
        ]
        for i, j in find_overlaps(views, written, written).items():
            raise ExchangeError(
                f"{self._core.name}: {operands[i].name} and {operands[j].name} are both written, "
                "and overlap in memory. Give each its own"
            )
        places = {operand.position: i for i, operand in enumerate(operands)}
        for i, j in (map(places.__getitem__, pair) for pair in self._core.late_reads):
            if find_overlaps(views, [i], [j]):
                raise ExchangeError(
                    f"{self._core.name}: {operands[i].name} is read after {operands[j].name} is "
                    f"written, and they overlap in memory. Pass a copy of {operands[i].name}"
                )
        # A staged output is written only after the kernel has read its inputs.
        in_place = [i for i in written if not operands[i].plan.copies]
        inputs = [i for i, o in enumerate(operands) if o.use is Use.READ and not o.plan.copies]
        for i, j in find_overlaps(views, inputs, in_place).items():
            cause = f"it overlaps the output {operands[j].name}"
            operands[i].plan.copy_because(Reason(cause, "give the output its own memory"))

    def _check_extents(self) -> bool:
        shapes = {operand.position: operand.plan.shape for operand in self._operands}
        shapes |= {position: output.type.shape for position, output in self._outputs.items()}
        spans = {}
        for operand in self._operands:
            if isinstance(operand.source, View) and not operand.plan.copies:
                low, high = byte_span(operand.source)
                spans[operand.position] = (high - low) * 8 // item_bits(operand.source)
        written = [i for i in shapes if self._contract.use(i) is not Use.READ]
        return check_extents(self._build, self._core.subject, shapes, spans, written)

    def explain(self) -> Plan:
        steps = {(operand.position, i): operand.step() for i, operand in enumerate(self._operands)}
        steps |= {(position, 0): output.step() for position, output in self._outputs.items()}
        return Plan(tuple(steps[key] for key in sorted(steps)))

    def run(self) -> Result:
        self._warn_of_large_copies()
        unknown = [operand.array for operand in self._operands if operand.use is Use.UNKNOWN]
        with reporting_writes(self._core.name, unknown), self._scope as scope:
            made = {}
            for position, output in self._outputs.items():
                with self._naming_errors(output.name):
                    made[position] = output.allocate(scope)
            arguments = self._stage([made.get(i, value) for i, value in enumerate(self._values)])
            try:
                result = self._launch(arguments)
                self._write_back()
            finally:
                for operand in self._operands:
                    if operand.use in (Use.WRITTEN, Use.UPDATED):
                        operand.mark_written()
            return self._results(arguments, result)

    def _warn_of_large_copies(self) -> None:
        for operand in self._operands if self._copy is None else ():
            size = operand.source.nbytes
            if (
                operand.plan.copies
                and size > _QUIET_STAGING_BYTES
                and operand.position not in self._core.warned
            ):
                self._core.warned.add(operand.position)
                warnings.warn(
                    f"{self._core.name}: {operand.name} is staged through a copy of "
                    f"{byte_size(size)}, since {operand.plan.causes}. To avoid it, "
                    f"{operand.plan.remedies}. To accept it, pass copy=True",
                    CopyWarning,
                    stacklevel=4,
                )

    def _stage(self, arguments: list[Argument]) -> list[Argument]:
        views: dict[int, list[View]] = {}
        for operand in self._operands:
            with self._naming_errors(operand.name):
                if isinstance(operand.source, View):
                    claim(operand.source)
                views.setdefault(operand.position, []).append(operand.stage(self._scope))
            if copy_log.listeners:
                record(replace(operand.step(), name=f"{self._core.name}: {operand.name}"))
        for position in range(len(arguments)):
            tree = self._trees.get(position)
            if tree is not None and not tree.is_bare:
                tensors = map(framework_named("tvm").adapter.wrap, views.get(position, ()))
                arguments[position] = tree.rebuild(
                    next(tensors) if is_loose_array(leaf) else leaf for leaf in tree.leaves
                )
            elif position in views:
                arguments[position] = views[position][0]
            elif self._contract.parameter(position).kind is Kind.STREAM:
                handle = 0 if self.device == CPU else self._scope.stream(self.device).handle
                arguments[position] = ctypes.c_void_p(handle)
        return arguments

    def _launch(self, arguments: list[Argument]) -> Result:
        if not self._has_work:
            return None
        build, device = self._build, self.device
        with contextlib.ExitStack() as stack:
            if device != CPU:
                pooled = build.pooled and not self._scope.is_capturing(device)
                stack.enter_context(launching(self._scope.stream(device), pooled=pooled))
            scratch = self._borrow_scratch(tuple(arguments)) if build.takes_scratch else None
            return _native.launch(
                build.function, tuple(arguments), build.generated, self._allocate, scratch
            )

    def _borrow_scratch(self, arguments: tuple[Argument, ...]) -> View | None:
        """None leaves it to the function, which asks the driver."""
        pool = self._scope.scratch_pool(self.device)
        if pool is None or not (nbytes := _native.measure_scratch(self._build.function, arguments)):
            return None
        with self._naming_errors("its scratch memory"):
            return allocate((nbytes,), DType("uint8"), self.device, Needs(), self._scope, pool)

    def _allocate(self, shape: tuple[int, ...], dtype: DType, device: Device) -> View:
        """Device memory that the kernel asks its environment for."""
        return allocate(shape, dtype, device, Needs(), self._scope, self._target.framework)

    def _write_back(self) -> None:
        changed = []
        for operand in self._operands:
            with self._naming_errors(operand.name):
                if operand.must_write_back(self._scope):
                    changed.append(operand)
        for operand in changed:
            with self._naming_errors(operand.name):
                operand.unstage(self._scope)

    def _results(self, arguments: list[Argument], result: Result) -> Result:
        name, replaced = self._core.name, {o.position for o in self._operands if o.is_replaced}
        results = []
        for position in filter(self._contract.is_returned, range(len(arguments))):
            if position in self._outputs:
                with self._naming_errors(self._outputs[position].name):
                    results.append(
                        self._outputs[position].deliver(arguments[position], self._scope)
                    )
            elif position in replaced:
                results.append(convert_result(name, arguments[position], self._target, self._scope))
            else:
                results.append(self._values[position])
        if not results:
            return convert_result(name, result, self._target, self._scope)
        return results[0] if len(results) == 1 else tuple(results)
