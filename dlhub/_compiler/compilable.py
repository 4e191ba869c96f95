"""A program that dlhub has the source of, so it can compile it for here or for a library."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from dlhub._base.devices import Device
from dlhub._base.environment import require_linux
from dlhub._base.errors import ArgumentError, Error
from dlhub._base.locks import RenewedLock
from dlhub._compiler.compile import compiled
from dlhub._compiler.jobs import CompileOptions, Job
from dlhub._compiler.linking import Compiled, Part, link
from dlhub._compiler.machine_code import Code
from dlhub._compiler.targets import CompileTarget, cpu_extensions
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._cuda import driver
from dlhub._kernels.program import Build, Program
from dlhub._libraries.archive import Archive
from dlhub._libraries.manifest import Record, build_record
from dlhub._libraries.programs import SavedProgram

_PICKLED = "kernel"


class Compilable(Program):
    """A program that dlhub has the source of. It compiles for this process or for a library."""

    devices: frozenset[str]

    def __init__(self, name: str, devices: frozenset[str], options: CompileOptions) -> None:
        self.name, self.devices, self.options = name, devices, options
        self._gpu: str | None = None  # the architecture that it first ran on
        self._running: dict[str, Code] = {}  # by target. While it is held, equal programs share it
        self._pickled: dict[str, Archive] = {}
        self._pickling = RenewedLock()

    @abstractmethod
    def job(self, target: TvmTarget, symbol: str | None = None) -> Job:
        """What to compile: for this process, or as `symbol` in a library."""

    @abstractmethod
    def _build(self, job: Job, device: Device) -> Build:
        """Compile it, and load it to run on `device`."""

    def _part(self, job: Job) -> Part:
        """Compile it to be linked, with the manifest's record of the build."""
        build, part = self._compile(job)
        return replace(part, record={"symbol": job.symbol} | build_record(build) | part.record)

    def _compile(self, job: Job) -> tuple[Build, Part]:
        code, part = compiled(job)
        if not job.to_link:
            self._running[str(job.target)] = code
        return replace(code.build, filled=self.filled), part

    @property
    def _entry(self) -> Record:
        """What the manifest says of it, whatever the device."""
        return {}

    def build(self, device: Device) -> Build:
        build = self._build(self.job(self.target_for(device)), device)
        if device.type == "cuda":
            self._gpu = self._gpu or driver.architecture(device.index)
        return build

    def target_for(self, device: Device) -> TvmTarget:
        """What it is compiled for, to run on a device of this process."""
        wanted = self.options.target or CompileTarget(device.type)
        if device.type == "cpu":
            return wanted.for_this_cpu()
        return wanted.for_gpu(driver.architecture(device.index))

    def targets(self, name: str, requested: Sequence[CompileTarget]) -> dict[str, TvmTarget]:
        """The TVM target for each device type that a library is to hold it for."""
        remedy = "Make it from its source in each process, where it compiles on first use"
        require_linux(f"saving or pickling {name}", remedy)
        requested = requested or [CompileTarget("cpu" if "cpu" in self.devices else "cuda")]
        chosen = {t.device: self._resolve(name, t) for t in requested if t.device in self.devices}
        if not chosen:
            raise ArgumentError(
                f"save: {name} runs on {' and '.join(sorted(self.devices))}, got a target for "
                f"{requested[0].device}. Change the target, or list both: ['cpu', 'cuda:sm_90']"
            )
        return chosen

    def _resolve(self, name: str, target: CompileTarget) -> TvmTarget:
        target = target if target.options else self.options.target or target
        if target.device == "cpu":
            return target.for_any_cpu()
        try:
            return target.for_gpu(target.architecture or self._gpu or driver.architecture(0))
        except Error as error:
            raise ArgumentError(
                f"{name}: there is no GPU here to ask, so the target must name an architecture, "
                "got 'cuda'. Pass one such as target='cuda:sm_90'"
            ) from error

    def export(self, name: str, targets: dict[str, TvmTarget], entry: Record) -> Compiled:
        parts: dict[str, Part] = {}
        for device, target in targets.items():
            # The first keeps the name. A user's names start with a letter, so no other clashes.
            symbol = f"_{device}_{name}" if parts else name
            part = parts[device] = self._part(self.job(target, symbol))
            if device == "cpu":
                part.record["extensions"] = cpu_extensions(target)
            else:
                part.record["architecture"] = str(target.attrs["arch"])
        return Compiled(entry | self._entry, parts)

    def saved(self) -> Program:
        # TIR can't be pickled, and a worker may have no compiler: send libraries.
        devices = self.devices if self._gpu or len(self.devices) == 1 else {"cpu"}
        with self._pickling:
            for device in sorted(devices - self._pickled.keys()):
                member = self.export(_PICKLED, self.targets(self.name, [CompileTarget(device)]), {})
                content = b"".join(link({_PICKLED: member}))
                self._pickled[device] = Archive.of(self.name, content)
            return SavedProgram(self.name, _PICKLED, self._pickled)
