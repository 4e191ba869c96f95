"""The code of a library's kernels and models."""

from collections.abc import Mapping
from dataclasses import replace

from dlhub._base.devices import Device
from dlhub._base.errors import Error
from dlhub._kernels.models.vm import vm_function
from dlhub._kernels.models.weights import Weight, with_weights
from dlhub._kernels.program import Build, Program
from dlhub._libraries import cpu, gpu, imports, manifest
from dlhub._libraries.archive import Archive
from dlhub._signatures.parser import parse_signature


class SavedProgram(Program):
    """The manifest's entry `key`, in a library for each device type."""

    def __init__(self, name: str, key: str, archives: Mapping[str, Archive]) -> None:
        self.name, self.devices = name, frozenset(archives)
        self.key, self.archives = key, dict(archives)
        entries = {device: (a.entries or {})[key] for device, a in archives.items()}
        self._records = {device: entry["builds"][device] for device, entry in entries.items()}
        self._model = next(iter(entries.values())).get("model")
        # That of its source, where it was recorded, so that a graph takes one for the other.
        unique = " ".join([key, *(archive.digest for archive in archives.values())])
        self.fingerprint = next(iter(entries.values())).get("digest", unique)
        self.is_model = bool(self._model) or any("weights" in r for r in self._records.values())
        if self._model:
            self.results = tuple(parse_signature(self._model["results"]))
        else:
            self._builds = {d: manifest.recorded_build(r) for d, r in self._records.items()}

    def check_cpu(self) -> None:
        if lacking := cpu.missing(self._records.get("cpu", {}).get("extensions", ())):
            raise Error(
                f"{self.name} needs a CPU with {', '.join(lacking)}, which this one lacks. "
                "Save it again with no target, which runs on any CPU"
            )

    def build(self, device: Device) -> Build:
        record = self._records[device.type]
        if device.type == "cuda":
            needs = {} if "forms" in record else self.archives["cuda"].gpu_requirements()
            gpu.check(self.name, record | needs, device)
        else:
            self.check_cpu()
        archive = self.archives[device.type]
        module = archive.module()
        if not self._model:
            function = module[record["symbol"]]
            if archive.weights is not None and "weights" in record:
                start = archive.weights.ctypes.data
                weights = [Weight(start + offset, nbytes) for offset, nbytes in record["weights"]]
                function = with_weights(self.name, function, weights, archive, device)
            return replace(self._builds[device.type], function=function)
        for index in record["module"]:
            module = module.imports[index]
        return Build(
            vm_function(self.name, module, record["symbol"], device, self._model["bounds"])
        )


class ForeignProgram(Program):
    """A function of a library that has no manifest."""

    def __init__(self, name: str, archive: Archive) -> None:
        self.name, self.archive, self.fingerprint = name, archive, f"{name} {archive.digest}"
        self.devices = frozenset({"cuda"}) if imports.CUDA in archive.kinds else None
        if is_executable(archive):  # the VM would run a CPU's code on device pointers
            self.devices = self.devices or frozenset({"cpu"})

    def build(self, device: Device) -> Build:
        module = self.archive.module()
        if is_executable(self.archive):
            return Build(vm_function(self.name, module, self.name, device, ()))
        return Build(module[self.name], on_runtime=self.archive.has_workspaces)


def is_executable(archive: Archive) -> bool:
    """Whether it was exported from Relax, so that its functions run on the VM."""
    return archive.kinds[:1] == [imports.EXECUTABLE]
