"""A Relax module as a kernel's code, compiled for each device on first use."""

from dlhub._base.aliases import RuntimeModule
from dlhub._base.devices import Device
from dlhub._compiler.analysis.aliases import TvmTarget
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.linking import Part
from dlhub._compiler.models.entry import Entry
from dlhub._compiler.models.lowering import compile_executable
from dlhub._compiler.targets import CompileTarget, compiling
from dlhub.kernels._libraries._manifest import Record
from dlhub.kernels._models._vm import vm_function
from dlhub.kernels._program import Build
from dlhub.kernels._runtime import load_cuda_runtime


class RelaxProgram(Compilable):
    """A flattened Relax module, whose builds run on the VM."""

    def __init__(self, entry: Entry, target: CompileTarget | None, *, schedule: bool) -> None:
        name = "model" if entry.symbol == "main" else entry.symbol
        devices = frozenset({target.device} if target else {"cpu", "cuda"})
        super().__init__(name, devices, target, schedule=schedule)
        self._source, self.results = entry, tuple(entry.results)

    @property
    def _entry(self) -> Record:
        return {"model": {"results": str(self._source.results), "bounds": self._source.bounds}}

    def _build(self, target: TvmTarget, device: Device) -> Build:
        if device.type == "cuda":
            load_cuda_runtime()
        source, executable = self._source, self._executable(target, "_model_")
        with compiling(self.name, target):  # LLVM makes machine code when the first VM starts
            return Build(vm_function(self.name, executable, source.symbol, device, source.bounds))

    def _part(self, symbol: str, target: TvmTarget) -> Part:
        executable = self._executable(target, f"_model{len(symbol)}_{symbol}_")
        return Part(executable, {"symbol": self._source.symbol})

    def _executable(self, target: TvmTarget, prefix: str) -> RuntimeModule:
        module, entry = self._source.module, self._source.symbol
        return compile_executable(self.name, module, entry, target, prefix, schedule=self.schedule)
