"""A Relax module as a kernel's code, compiled for each device on first use."""

from dataclasses import replace

from dlhub._arrays.reading import view
from dlhub._base.devices import Device
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.jobs import CompileOptions, Job, JobKind
from dlhub._compiler.linking import Part
from dlhub._compiler.models.entry import Entry
from dlhub._compiler.targets import compiling
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._kernels.models.vm import vm_function
from dlhub._kernels.models.weights import Weight, with_weights
from dlhub._kernels.program import Build
from dlhub._kernels.runtime import load_cuda_runtime
from dlhub._libraries.manifest import Record


class _ModelProgram(Compilable):
    is_model = True
    _kind: JobKind

    def __init__(self, entry: Entry, options: CompileOptions) -> None:
        name = "model" if entry.symbol == "main" else entry.symbol
        devices = frozenset({options.target.device} if options.target else {"cpu", "cuda"})
        super().__init__(name, devices, options)
        self._source = entry

    def job(self, target: TvmTarget, symbol: str | None = None) -> Job:
        return Job(
            self._kind,
            self.name,
            self._source.module,
            self.options,
            target,
            symbol or self.name,
            to_link=symbol is not None,
            entry=self._source.symbol,
            bounds=self._source.bounds,
        )


class FunctionProgram(_ModelProgram):
    """A static graph, which becomes one function that writes its results as a kernel does."""

    _kind = JobKind.STATIC_MODEL

    def _build(self, job: Job, device: Device) -> Build:
        build, part = self._compile(job)
        with compiling(self.name, job.target):  # LLVM makes machine code now
            function = part.module[job.symbol]
        views = [view(weight.laid_out()) for weight in part.weights or ()]
        weights = [Weight(each.data_ptr, each.nbytes) for each in views]
        function = with_weights(self.name, function, weights, views, device)
        return replace(build, function=function)

    def _compile(self, job: Job) -> tuple[Build, Part]:
        build, part = super()._compile(job)
        inputs, results = len(self._source.signature), len(self._source.results)
        return replace(build, filled=frozenset(range(inputs, inputs + results))), part


class VmProgram(_ModelProgram):
    """Any other graph, whose builds run on the Relax VM and return their results."""

    _kind = JobKind.VM_MODEL

    def __init__(self, entry: Entry, options: CompileOptions) -> None:
        super().__init__(entry, options)
        self.results = tuple(entry.results)

    @property
    def _entry(self) -> Record:
        return {"model": {"results": str(self._source.results), "bounds": self._source.bounds}}

    def _build(self, job: Job, device: Device) -> Build:
        if device.type == "cuda":
            load_cuda_runtime()
        _, part = self._compile(job)
        with compiling(self.name, job.target):  # LLVM makes machine code when the first VM starts
            return Build(vm_function(self.name, part.module, job.entry, device, job.bounds))

    def _part(self, job: Job) -> Part:
        _, part = self._compile(job)
        return replace(part, record={"symbol": job.entry} | part.record)
