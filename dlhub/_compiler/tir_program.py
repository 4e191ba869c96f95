"""A PrimFunc as a kernel's code, compiled for each device on first use."""

import ctypes
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._base.devices import Device
from dlhub._base.errors import Error
from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.arithmetic.sealing import protected, readable
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.compile import lower
from dlhub._compiler.cpu.schedule import program as cpu
from dlhub._compiler.jobs import CompileOptions, Job, JobKind
from dlhub._compiler.remembering import remembered
from dlhub._compiler.signatures.parameters import declared_parameters
from dlhub._compiler.targets import compiling
from dlhub._compiler.tir import rewrites
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._compiler.tir.nodes import extern_name, find
from dlhub._compiler.transforms.derivations import Derived, derive, find_splits
from dlhub._kernels.derivations import Request, Split
from dlhub._kernels.program import Build, Derivation
from dlhub._libraries.manifest import Record
from dlhub._signatures.signature import Access, Signature, Strides


class TirProgram(Compilable):
    """A PrimFunc, with the alignment and strides that it is to be compiled for."""

    def __init__(
        self,
        name: str,
        function: tirx.PrimFunc,
        options: CompileOptions,
        *,
        devices: frozenset[str],
        strides: Mapping[int, Strides],
        filled: frozenset[int],
    ) -> None:
        super().__init__(name, devices, options)
        self.function, self._strides, self.filled = function, strides, filled
        self._exact: Callable[[], tirx.PrimFunc] | None = None  # what to differentiate instead
        # The float64 scalars that stand for Python's floats. Traced, such a float is a float32.
        self.python_floats: frozenset[int] = frozenset()
        self._derived: dict[Request, Derivation] = {}

    @cached_property
    def fingerprint(self) -> str:
        # Libraries and saved torch programs hold it, so what goes into it must not change.
        # The script leaves out a constant's values, which the hash covers.
        function = readable(self.function).with_attr("global_symbol", "kernel")
        options = f"{self.options.target} {self.options.schedule}"
        content = f"{function.script()} {tvm_ffi.structural_hash(function)} {options}"
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def _entry(self) -> Record:
        return {"digest": self.fingerprint}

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
        function, wiring, exact = _derived(name, source, again, outputs, request)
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
            replace(self.options, align=None),
            devices=self.devices,
            strides=strides,
            filled=filled,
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
        splits = find_splits(self.function, outputs)
        return tuple(split for split in splits if split.is_free or self.options.schedule)

    def job(self, target: TvmTarget, symbol: str | None = None) -> Job:
        own = symbol or (self.name if self.name.isidentifier() else f"_{self.name}")
        return Job(
            JobKind.KERNEL,
            self.name,
            tvm.IRModule({own: self.function}),
            self.options,
            target,
            own,
            to_link=symbol is not None,
            strides=self._strides,
        )

    def script(self, device: Device) -> str:
        job = self.job(self.target_for(device))
        with compiling(self.name, job.target):
            function = lower(job).kernels[job.symbol]
            if not job.on_gpu and self.options.schedule:
                function = cpu.scheduled(function, job.target)
            return str(readable(function).with_attr("global_symbol", self.name).script())

    def _build(self, job: Job, device: Device) -> Build:
        if device.type == "cpu":
            _check_externs(self.name, self.function)
        build, part = self._compile(job)
        with compiling(self.name, job.target):  # LLVM makes machine code now
            return replace(build, function=part.module[job.symbol])


def _derived(
    name: str,
    function: tirx.PrimFunc,
    exact: Callable[[], tirx.PrimFunc] | None,
    outputs: list[int],
    request: Request,
) -> Derived:
    """`derive`, by way of the disk cache. What is `exact` is still made only when it is needed."""
    afresh = cache(lambda: derive(name, function, exact, outputs, request))
    if exact is not None:  # no key would cover it
        return afresh()
    found, wiring, has_exact = remembered(
        lambda: (*afresh()[:2], afresh().exact is not None),
        function,
        "derive",
        name,
        outputs,
        request,
    )

    def exactly() -> tirx.PrimFunc:
        make = afresh().exact
        assert make is not None
        return make()

    return Derived(found, wiring, exactly if has_exact else None)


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
