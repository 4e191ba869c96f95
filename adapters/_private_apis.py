"""The one gate to a framework's private interfaces, which may change in any of its releases."""

import os
from collections.abc import Callable
from typing import TypeVar

from dlhub._base.errors import type_name

SWITCH = "DLHUB_NO_PRIVATE_APIS"

_Found = TypeVar("_Found")


def are_allowed() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in ("", "0", "false", "no", "off")


def attempt(find: Callable[[], _Found]) -> tuple[_Found | None, str]:
    """What `find` makes of private interfaces; or None, and the reason to do without them."""
    if not are_allowed():
        return None, f"{SWITCH} is set"
    try:
        return find(), ""
    except Exception as error:  # a release that dlhub hasn't met may raise anything
        detail = str(error).strip().partition("\n")[0]
        return None, f"its private interfaces have changed ({type_name(error)}: {detail})"
