"""`load` and `Library`."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlhub._base import html
from dlhub._base.errors import ArgumentError, Error, suggestion, type_name
from dlhub._base.options import check_alignment, check_flag
from dlhub._kernels.derivations import Request
from dlhub._kernels.kernel import Kernel
from dlhub._kernels.models.model import Model, restore_model
from dlhub._kernels.program import Derivation
from dlhub._libraries import imports
from dlhub._libraries.archive import Archive
from dlhub._libraries.manifest import Record, recorded_gradient
from dlhub._libraries.programs import ForeignProgram, SavedProgram, is_executable
from dlhub._signatures.parser import parse_signature


class _UnknownNameError(ArgumentError, AttributeError, KeyError):
    """A name that a library lacks. `hasattr` and `except KeyError` work as for any container."""

    def __str__(self) -> str:
        return str(self.args[0])


class Library:
    """The kernels and models of a file, as `lib.name` or `lib["name"]`. Made by `dlhub.load`."""

    __module__ = "dlhub"

    def __init__(self, path: str, members: dict[str, Kernel | Model]) -> None:
        self._path, self._members = path, members
        # As attributes, they cost no lookup of dlhub's in a hot loop.
        vars(self).update({name: members[name] for name in members if not name.startswith("_")})

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, str) and name in self._members:
            return self._members[name]
        names = list(self._members)
        raise _UnknownNameError(
            f"{self._path} has no kernel {name!r}.{suggestion(str(name), names)} "
            f"It has {', '.join(names[:20])}{', ...' * (len(names) > 20)}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        lines = (f"\n  {name}{member._call_text}" for name, member in self._members.items())
        return f"<dlhub.Library {self._path!r}{''.join(lines)}>"

    def _repr_html_(self) -> str:
        entries = ((name, member._call_text) for name, member in self._members.items())
        return html.listing("Library", self._path, entries)


def load(
    path: str | os.PathLike[str],
    *,
    align: int | None = None,
    strided: bool = False,
    copy: bool | None = None,
) -> Library:
    """Open a library written by `dlhub.save`, by TVM or with tvm-ffi. This runs its code.

    Args:
        path: The file. Its kernels keep working if it is changed or deleted. If it is read-only,
            its models' weights are mapped, and then it must not be written in place.
        align: The alignment in bytes that a foreign library's kernels need. dlhub's own say theirs.
        strided: Whether a foreign library's kernels take any strides.
        copy: False refuses to stage an argument through a copy; True stages without a warning.
    """
    align, copy = check_alignment(align), check_flag("copy", copy)
    strided = bool(check_flag("strided", strided, optional=False))
    file = checked_path(path)
    archive = _read(file)
    members: dict[str, Kernel | Model]
    if archive.entries is None:
        members = {
            name: Kernel(
                ForeignProgram(name, archive), None, align=align, strided=strided, copy=copy
            )
            for name in _foreign_names(file, archive)
        }
    else:
        try:
            # The other entries are gradients.
            entries = {n: entry for n, entry in archive.entries.items() if not n.startswith("_")}
            members = {n: _member(n, entry, archive, copy) for n, entry in entries.items()}
        except (KeyError, StopIteration, TypeError, ValueError) as error:
            raise Error(f"{file} has a damaged manifest ({error!r}). Save it again") from error
    if imports.CUDA not in archive.kinds:  # those need a driver, so they wait for their first call
        archive.module()
    return Library(str(file), members)


def checked_path(path: object) -> Path:
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        found = repr(text) if isinstance(path, str) else type_name(path)
        raise ArgumentError(f"path must name a file, got {found}. Pass one such as 'kernels.so'")
    return Path(os.path.expanduser(text))


def special_kind(file: Path) -> str:
    """What is at the path, unless that is a regular file. Raises OSError."""
    kinds = {stat.S_IFREG: "", stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO"}
    return kinds.get(stat.S_IFMT(file.stat().st_mode), "a device or a socket")


def _read(file: Path) -> Archive:
    try:
        if found := special_kind(file):
            raise Error(f"{file} must be a shared library, got {found}. Name the file")
        with file.open("rb") as stream:
            return Archive.read(str(file), stream, str(file.resolve()))
    except OSError as error:
        hint = suggestion(file.name, (other.name for other in _libraries_beside(file)))
        raise Error(f"{file} can't be read: {error.strerror}.{hint} Check the path") from error


def _libraries_beside(file: Path) -> Iterator[Path]:
    return file.parent.glob("*.so") if os.path.isdir(file.parent) else iter(())


def _foreign_names(file: Path, archive: Archive) -> list[str]:
    if is_executable(archive):
        return re.findall(r"^@(\S+):$", archive.module()["as_text"](), re.MULTILINE)
    if not archive.functions and archive.registers:
        raise Error(
            f"{file} exports no functions: it registers them under global names. Import its "
            "package, or call tvm_ffi.load_module on it; then pass dlhub.kernel one of the names "
            "from tvm_ffi.registry.list_global_func_names()"
        )
    if not archive.functions:
        raise Error(
            f"{file} must export TVM functions (symbols named __tvm_ffi_*), got a library with "
            "none. Export them with TVM_FFI_DLL_EXPORT_TYPED_FUNC, or build it with a current TVM"
        )
    return archive.functions


def _member(name: str, entry: Record, archive: Archive, copy: bool | None) -> Kernel | Model:
    program = SavedProgram(name, name, dict.fromkeys(entry["builds"], archive))
    program.check_cpu()
    program.stored = tuple(_gradient(name, each, archive) for each in entry.get("gradients", ()))
    signature = parse_signature(entry["signature"])
    kernel = Kernel(program, signature, returned=tuple(entry["returned"]), copy=copy)
    return restore_model(kernel, entry["structure"]) if program.is_model else kernel


def _gradient(name: str, record: Record, archive: Archive) -> tuple[Request, Derivation]:
    request, wiring, key = recorded_gradient(record)
    if key is None:
        return request, Derivation(None, None, wiring)
    entry = (archive.entries or {})[key]
    program = SavedProgram(f"{name}_{request.mode}", key, dict.fromkeys(entry["builds"], archive))
    return request, Derivation(program, parse_signature(entry["signature"]), wiring)
