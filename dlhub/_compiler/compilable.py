"""A program that dlhub has the source of, so it can compile it for here or for a library."""

from abc import abstractmethod
from collections.abc import Sequence

from dlhub._base.devices import Device
from dlhub._base.environment import require_linux
from dlhub._base.errors import ArgumentError, Error
from dlhub._base.locks import RenewedLock
from dlhub._compiler.linking import Compiled, Part, link
from dlhub._compiler.targets import CompileTarget, cpu_extensions
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._cuda import driver
from dlhub._kernels.program import Build, Program
from dlhub._libraries.archive import Archive
from dlhub._libraries.manifest import Record
from dlhub._libraries.programs import SavedProgram

_PICKLED = "kernel"


class Compilable(Program):
    """A program that dlhub has the source of. It compiles for this process or for a library."""

    devices: frozenset[str]

    def __init__(
        self, name: str, devices: frozenset[str], target: CompileTarget | None, *, schedule: bool
    ) -> None:
        self.name, self.devices, self._target, self.schedule = name, devices, target, schedule
        self._gpu: str | None = None  # the architecture that it first ran on
        self._pickled: dict[str, Archive] = {}
        self._pickling = RenewedLock()

    @abstractmethod
    def _build(self, target: TvmTarget, device: Device) -> Build:
        """Compile it for a TVM target, to run in this process."""

    @abstractmethod
    def _part(self, symbol: str, target: TvmTarget) -> Part:
        """Compile it for a TVM target, to be linked."""

    @property
    def _entry(self) -> Record:
        """What the manifest says of it, whatever the device."""
        return {}

    def build(self, device: Device) -> Build:
        if device.type == "cpu":
            return self._build(self.target_for(device), device)
        build = self._build(self.target_for(device), device)
        self._gpu = self._gpu or driver.architecture(device.index)
        return build

    def target_for(self, device: Device) -> TvmTarget:
        """What it is compiled for, to run on a device of this process."""
        wanted = self._target or CompileTarget(device.type)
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
        target = target if target.options else self._target or target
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
            part = parts[device] = self._part(symbol, target)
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
                compiled = self.export(
                    _PICKLED, self.targets(self.name, [CompileTarget(device)]), {}
                )
                self._pickled[device] = Archive.of(self.name, link({_PICKLED: compiled}))
            return SavedProgram(self.name, _PICKLED, self._pickled)
