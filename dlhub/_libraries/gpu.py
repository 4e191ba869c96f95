"""Whether a GPU and its driver can run a library's device code."""

import re
from collections.abc import Iterable

from dlhub._base.devices import Device
from dlhub._base.errors import Error
from dlhub._cuda import driver
from dlhub._libraries.manifest import Record

FAT_BINARY = b"\x50\xed\x55\xba"
_RELEASE = re.compile(rb"Cuda compilation tools, release (\d+)\.(\d+)")


def unrecorded_requirements(content: bytes, modules: Iterable[bytes | memoryview]) -> Record:
    """What a library's bytes, and its CUDA `modules`, show where its manifest doesn't say."""
    release = _RELEASE.search(content)
    is_bare = any(b"\x7fELF" in code and FAT_BINARY not in code for code in map(bytes, modules))
    return {
        "cuda": release and [int(number) for number in release.groups()],
        "forms": ["cubin"] if is_bare else ["cubin", "ptx"],
    }


def check(name: str, record: Record, device: Device) -> None:
    needed, actual = record["architecture"], driver.architecture(device.index)
    old, new = (int(each.removeprefix("sm_").rstrip("af")) for each in (needed, actual))
    is_family = old // 10 == new // 10
    has_cubin = is_family and "cubin" in record["forms"]
    has_ptx = "ptx" in record["forms"] and (is_family or not needed.endswith("f"))
    if new < old or (new > old and needed.endswith("a")) or not (has_cubin or has_ptx):
        raise Error(
            f"{name} was compiled for {needed}, but {device} is {actual}. "
            f"Save it again with target='cuda:{actual}'"
        )
    here = driver.version()
    built = driver.Version(*record["cuda"] or here)
    # A cubin runs on any driver of its major version, but PTX on none older than its compiler.
    if built.major > here.major or (built > here and not has_cubin):
        raise Error(
            f"{name} was compiled with CUDA {built}, but the driver is for CUDA {here}. Update the "
            f"driver, or save it again after pip install 'cuda-toolkit[nvrtc,cudart]=={here}.*'"
        )
