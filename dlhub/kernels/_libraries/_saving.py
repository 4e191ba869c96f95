"""The parts of `save` that need no compiler: its checks, and writing the file."""

import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path

from dlhub._base.errors import ArgumentError, Error, type_name
from dlhub.kernels._generic._kernel import GenericKernel, unspecialised
from dlhub.kernels._kernel import Kernel
from dlhub.kernels._models._model import Model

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
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise Error(f"{file} must be a file in a folder that exists. Create that, or name another")


def replace_file(file: Path, content: bytes) -> None:
    """A reader, or a process that has mapped the old file, never sees half of the new one."""
    real = file.resolve()
    draft = real.with_name(f".dlhub-{uuid.uuid4().hex}")
    try:
        with open(draft, "xb") as stream:
            try:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
                draft.replace(real)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{file} can't be written: {error.strerror}. Save it elsewhere") from error
