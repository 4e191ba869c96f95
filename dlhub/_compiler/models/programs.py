"""A Relax module as a kernel's code, compiled for each device on first use."""

from dataclasses import replace

from dlhub._base.devices import Device
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.linking import Part
from dlhub._compiler.models.entry import Entry
from dlhub._compiler.models.lowering import compile_executable, compile_function
from dlhub._compiler.targets import CompileTarget, compiling
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._kernels.models.vm import vm_function
from dlhub._kernels.models.weights import Weight, with_weights
from dlhub._kernels.program import Build
from dlhub._kernels.runtime import load_cuda_runtime
from dlhub._libraries.manifest import Record, build_record

_PREFIX = "_model_"


class _ModelProgram(Compilable):
    is_model = True

    def __init__(self, entry: Entry, target: CompileTarget | None, *, schedule: bool) -> None:
        name = "model" if entry.symbol == "main" else entry.symbol
        devices = frozenset({target.device} if target else {"cpu", "cuda"})
        super().__init__(name, devices, target, schedule=schedule)
        self._source = entry


class FunctionProgram(_ModelProgram):
    """A static graph, which becomes one function that writes its results as a kernel does."""

    def _build(self, target: TvmTarget, device: Device) -> Build:
        part, build = self._compile(self.name, _PREFIX, target, to_link=False)
        with compiling(self.name, target):  # LLVM makes machine code now
            function = part.module[self.name]
        weights = [Weight(each.data_ptr, each.nbytes) for each in part.weights or ()]
        function = with_weights(self.name, function, weights, part.weights, device)
        return replace(build, function=function)

    def _part(self, symbol: str, target: TvmTarget) -> Part:
        part, build = self._compile(symbol, _prefix(symbol), target, to_link=True)
        return replace(part, record={"symbol": symbol} | build_record(build) | part.record)

    def _compile(
        self, symbol: str, prefix: str, target: TvmTarget, *, to_link: bool
    ) -> tuple[Part, Build]:
        return compile_function(
            self.name, self._source, target, symbol, prefix, schedule=self.schedule, to_link=to_link
        )


class VmProgram(_ModelProgram):
    """Any other graph, whose builds run on the Relax VM and return their results."""

    def __init__(self, entry: Entry, target: CompileTarget | None, *, schedule: bool) -> None:
        super().__init__(entry, target, schedule=schedule)
        self.results = tuple(entry.results)

    @property
    def _entry(self) -> Record:
        return {"model": {"results": str(self._source.results), "bounds": self._source.bounds}}

    def _build(self, target: TvmTarget, device: Device) -> Build:
        if device.type == "cuda":
            load_cuda_runtime()
        source, executable = self._source, self._compile(_PREFIX, target, to_link=False).module
        with compiling(self.name, target):  # LLVM makes machine code when the first VM starts
            return Build(vm_function(self.name, executable, source.symbol, device, source.bounds))

    def _part(self, symbol: str, target: TvmTarget) -> Part:
        part = self._compile(_prefix(symbol), target, to_link=True)
        return replace(part, record={"symbol": self._source.symbol} | part.record)

    def _compile(self, prefix: str, target: TvmTarget, *, to_link: bool) -> Part:
        return compile_executable(
            self.name, self._source, target, prefix, schedule=self.schedule, to_link=to_link
        )


def _prefix(symbol: str) -> str:
    """Keeps a model's kernels apart from the others in a library."""
    return f"_model{len(symbol)}_{symbol}_"
