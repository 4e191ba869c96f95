"""What dlhub raises and warns of, and the wording that its messages share."""

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType


class Error(Exception):
    """The base of every refusal."""

    __module__ = "dlhub"


class ExchangeError(Error, BufferError):
    """An array can't cross to where it is wanted."""

    __module__ = "dlhub"


class ArgumentError(Error, TypeError):
    """A call or a signature is wrong."""

    __module__ = "dlhub"


class OutOfMemoryError(Error, MemoryError):
    """There is no memory for a kernel's or a model's own arrays."""


class CopyWarning(UserWarning):
    """A large kernel argument was staged through a copy that the caller didn't ask for."""

    __module__ = "dlhub"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{module} can't be imported ({error}). "
            f"Install dlhub with its '{extra}' extra: dlhub[{extra}]"
        ) from error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, with a leading space; or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def type_name(value: object) -> str:
    """What came, without its values."""
    return "None" if value is None else type(value).__name__


@contextlib.contextmanager
def naming_errors(subject: str) -> Iterator[None]:
    """Name the array in the refusals that are raised within, which are worded to follow a name."""
    try:
        yield
    except ExchangeError as error:
        raise ExchangeError(f"{subject} {error}") from error.__cause__
