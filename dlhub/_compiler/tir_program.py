"""A PrimFunc as a kernel's code, compiled for each device on first use."""

import ctypes
import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._base.devices import Device
from dlhub._base.errors import Error
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.arithmetic.narrow_floats import with_wide_scalars
from dlhub._compiler.arithmetic.sealing import protected, readable
from dlhub._compiler.code import generate
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.cpu.schedule import program as cpu
from dlhub._compiler.cuda import schedule as gpu
from dlhub._compiler.linking import Part
from dlhub._compiler.signatures.parameters import declared_parameters
from dlhub._compiler.targets import CompileTarget, compiling
from dlhub._compiler.tir import rewrites
from dlhub._compiler.tir.aliases import Buffer, IrNode, TvmTarget
from dlhub._compiler.tir.nodes import (
    dtype_of,
    extern_name,
    find,
    is_buffer,
)
from dlhub._compiler.transforms import checks, reductions
from dlhub._compiler.transforms.gradients.derivatives import derive, find_splits
from dlhub._kernels.derivations import Request, Split
from dlhub._kernels.program import ELEMENT_ALIGNMENT, TVM_ALIGNMENT, Build, Derivation
from dlhub._libraries.manifest import Record, build_record
from dlhub._signatures.signature import Access, Signature, Strides


class TirProgram(Compilable):
    """A PrimFunc, with the alignment and strides that it is to be compiled for."""

    def __init__(
        self,
        name: str,
        function: tirx.PrimFunc,
        *,
        devices: frozenset[str],
        target: CompileTarget | None,
        align: int | None,
        strides: Mapping[int, Strides],
        filled: frozenset[int],
        schedule: bool,
    ) -> None:
        super().__init__(name, devices, target, schedule=schedule)
        self.function, self._align, self._strides, self.filled = function, align, strides, filled
        self._exact: Callable[[], tirx.PrimFunc] | None = None  # what to differentiate instead
        # The float64 scalars that stand for Python's floats. Traced, such a float is a float32.
        self.python_floats: frozenset[int] = frozenset()
        self._derived: dict[Request, Derivation] = {}

    @cached_property
    def digest(self) -> str:
        # The script leaves out a constant's values, which the hash covers.
        function = readable(self.function).with_attr("global_symbol", "kernel")
        options = f"{self._target} {self.schedule}"
        content = f"{function.script()} {tvm_ffi.structural_hash(function)} {options}"
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def _entry(self) -> Record:
        return {"digest": self.digest}

    def derive(self, request: Request, signature: Signature) -> Derivation:
        if (found := self._derived.get(request)) is None:
            found = self._derived.setdefault(request, self._derive(request, signature))
        if isinstance(found.program, TirProgram):  # it is saved for the same devices
            found.program._gpu = found.program._gpu or self._gpu
        return found

    def _derive(self, request: Request, signature: Signature) -> Derivation:
        name, parameters = f"{self.name}_{request.mode}", list(signature)
        outputs = [i for i, each in enumerate(parameters) if each.access is Access.OUT]
        traced = dict.fromkeys(self.python_floats.intersection(request.inputs), "float32")
        source, instead = rewrites.with_scalar_types(self.function, traced), self._exact
        again = instead and (lambda: rewrites.with_scalar_types(instead(), traced))
        function, wiring, exact = derive(name, source, again, outputs, request)
        if function is None:
            return Derivation(None, None, wiring)
        # An input that reached this function as it lay reaches the derived one so too.
        strides = {
            i: layout
            for i, (kind, position, _) in enumerate(wiring.sources)
            if kind == "value" and (layout := parameters[position].strides)
        }
        filled = frozenset(range(len(wiring.sources), len(function.params)))
        program = TirProgram(
            name,
            protected(function),
            devices=self.devices,
            target=self._target,
            align=None,
            strides=strides,
            filled=filled,
            schedule=self.schedule,
        )
        program._exact = exact
        program.python_floats = frozenset(
            i
            for i, (kind, position, _) in enumerate(wiring.sources)
            if kind == "value" and position in self.python_floats and position not in traced
        )
        declared = (
            replace(
                each,
                access=Access.OUT if i in filled else Access.IN,
                strides=strides.get(i, Strides.PACKED),
            )
            for i, each in enumerate(declared_parameters(name, function, Effects(function)))
        )
        return Derivation(program, Signature(tuple(declared)), wiring)

    def splits(self, signature: Signature) -> tuple[Split, ...]:
        outputs = [i for i, each in enumerate(signature) if each.access is Access.OUT]
        # A split that isn't free takes derived code, which would lack the author's own schedule.
        return tuple(s for s in find_splits(self.function, outputs) if s.is_free or self.schedule)

    def script(self, device: Device) -> str:
        target = self.target_for(device)
        with compiling(self.name, target):
            function, _ = self._prepare(target)
            if device.type == "cpu" and self.schedule:
                function = cpu.scheduled(function, target)
            return str(readable(function).with_attr("global_symbol", self.name).script())

    def _build(self, target: TvmTarget, device: Device) -> Build:
        if device.type == "cpu":
            _check_externs(self.name, self.function)
        with compiling(self.name, target):
            function, build = self._prepare(target)
            symbol = self.name if self.name.isidentifier() else f"_{self.name}"
            part, build = self._compile(function, build, symbol, target, to_link=False)
            return replace(build, function=part.module[symbol])

    def _part(self, symbol: str, target: TvmTarget) -> Part:
        with compiling(self.name, target):
            function, build = self._prepare(target)
            part, build = self._compile(function, build, symbol, target, to_link=True)
            return Part(part.module, {"symbol": symbol} | build_record(build) | part.record)

    def _prepare(self, target: TvmTarget) -> tuple[tirx.PrimFunc, Build]:
        """The function to compile, and what it will need of its arguments."""
        if target.kind.name == "cuda":
            function, first = checks.checked_on_gpu(self.name, self.function)
        else:
            function, first = checks.checked(self.name, self.function)
        align = self._align or ELEMENT_ALIGNMENT
        if target.kind.name == "cuda":
            function, effects = gpu.scheduled(self.name, function, target)
            if self._strides:  # a vector load would need each row aligned
                function = rewrites.without_vector_loops(function)
            if gpu.has_vectors(function):
                align = max(align, gpu.VECTOR_ALIGNMENT)
        else:
            effects = Effects(function := reductions.with_starts_first(function))
        buffers = [parameter for parameter in function.params if is_buffer(parameter)]
        views = Effects(function) if target.kind.name == "cuda" else effects
        # Code that can't be seen may rely on the alignment that the buffers declare.
        if views.exposed and not self._align:
            align = max(align, TVM_ALIGNMENT, *(buffer.ty.data_alignment for buffer in buffers))
        if align or views.retyped:
            align = max(align, *map(rewrites.element_size, views.buffers))
        function, nonempty = self._refusing_empty_reductions(function, effects)
        function = rewrites.starting_with(first, function)
        function = rewrites.redeclared(function, views.buffers, align, self._strides)
        return with_wide_scalars(function), Build(
            None,
            align=align,
            generated=True,
            index_bits=32 if any(map(_may_overflow, filter(is_buffer, function.params))) else 64,
            nonempty=nonempty,
            filled=self.filled,
        )

    def _refusing_empty_reductions(
        self, function: tirx.PrimFunc, effects: Effects
    ) -> tuple[tirx.PrimFunc, tuple[tuple[int, int], ...]]:
        """The axes that must not be empty. The function itself checks any other length."""
        axes: dict[IrNode, tuple[int, int]] = {}
        for position, shape in effects.shapes.items():
            for axis, size in enumerate(shape):
                axes.setdefault(size, (position, axis))
        nonempty = []
        for size, length in reductions.required_lengths(effects).items():
            if size in axes:
                nonempty.append(axes[size])
            else:
                function = reductions.refusing_empty(self.name, function, length)
        return function, tuple(nonempty)

    def _compile(
        self,
        function: tirx.PrimFunc,
        build: Build,
        symbol: str,
        target: TvmTarget,
        *,
        to_link: bool,
    ) -> tuple[Part, Build]:
        module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
        return generate(module, build, target, schedule=self.schedule, to_link=to_link)


def _may_overflow(buffer: Buffer) -> bool:
    """Whether 32-bit arithmetic can meet an index that is too large for it."""
    narrow = [s for s in (*buffer.ty.shape, *buffer.ty.strides) if dtype_of(s).endswith("32")]
    constants = [size.value for size in narrow if isinstance(size, tirx.IntImm)]
    return len(constants) < len(narrow) or math.prod(constants) >= 2**31


def _check_externs(name: str, function: tirx.PrimFunc) -> None:
    """TVM's JIT crashes on a C function that the process doesn't have."""
    keys = [node.attr_key for node in find(function.body, tirx.AttrStmt)]
    for node in find(function.body, tirx.For, s_tir.SBlock):
        keys += node.annotations.keys()
    if "pragma_import_llvm" in keys:  # it brings its own
        return
    process = ctypes.CDLL(None)
    for call in find(function.body, ir.Call):
        if (symbol := extern_name(call)) and not hasattr(process, symbol):
            raise Error(
                f"{name}: it calls the C function {symbol}, which this process doesn't have. "
                "Load its library first: ctypes.CDLL(path, ctypes.RTLD_GLOBAL)"
            )
