"""What dlhub is installed beside: the operating system, and other packages' releases."""

import platform
import re
from types import ModuleType

from dlhub._base.errors import Error


def is_linux() -> bool:
    return platform.system() == "Linux"


def require_linux(subject: str, remedy: str) -> None:
    if not is_linux():
        raise Error(f"{subject} needs Linux, and this is {platform.system()}. {remedy}")


def release_of(package: ModuleType) -> tuple[int, ...]:
    """Its major and minor version."""
    return tuple(map(int, re.findall(r"\d+", str(package.__version__))[:2]))
