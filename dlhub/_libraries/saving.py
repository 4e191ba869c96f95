"""The parts of `save` that need no compiler: its checks, and writing the file."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from dlhub._base.errors import ArgumentError, Error, type_name
from dlhub._kernels.generic.kernel import GenericKernel, unspecialised
from dlhub._kernels.kernel import Kernel
from dlhub._kernels.models.model import Model
from dlhub._libraries.library import special_kind
from dlhub._libraries.weights import Bytes

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,199}")


def check_members(kernels: object) -> None:
    """Refuse anything but kernels and models under names that can be symbols."""
    if not isinstance(kernels, Mapping) or not kernels:
        found = "an empty one" if isinstance(kernels, Mapping) else type_name(kernels)
        raise ArgumentError(f"save: kernels must be a dict, got {found}. Pass {{'name': kernel}}")
    for name, member in kernels.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ArgumentError(
                "save: a name must be a letter and then up to 199 ASCII letters, digits or "
                f"underscores, got {name!r}. Rename it"
            )
        if isinstance(member, GenericKernel):
            raise ArgumentError(f"save: {unspecialised(name)}")
        if not isinstance(member, Kernel | Model):
            raise ArgumentError(
                f"save: {name} must be a Kernel or a Model, got {type_name(member)}. "
                "Make one with dlhub.kernel or dlhub.model"
            )


def check_destination(file: Path) -> None:
    """Refuse a path that can't be written, before the time is spent on compiling."""
    try:
        found = special_kind(file)
    except (FileNotFoundError, NotADirectoryError):
        found = ""
    except OSError as error:
        raise _unwritable(file, error) from error
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise Error(f"{file} must be a file in a folder that exists. Create that, or name another")
    if found:
        raise Error(f"{file} must be a regular file, got {found}. Save to a file, and copy that")


def replace_file(file: Path, pieces: Iterable[Bytes]) -> None:
    """A reader, or a process that has mapped the old file, never sees half of the new one."""
    real = Path(os.path.realpath(file))
    draft = real.with_name(f".dlhub-{uuid.uuid4().hex}")
    try:
        replaces = real.exists()
        try:
            draft.touch(0o600 if replaces else 0o666, exist_ok=False)
            with open(draft, "wb") as stream:
                if replaces:
                    _copy_permissions(real, draft)
                stream.writelines(pieces)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(file, error) from error


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    # Only root can give a file away, and some file systems have neither owners nor modes.
    with contextlib.suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with contextlib.suppress(PermissionError):
        shutil.copystat(old, new)


def _unwritable(file: Path, error: OSError) -> Error:
    return Error(f"{file} can't be written: {error.strerror}. Save it elsewhere")
