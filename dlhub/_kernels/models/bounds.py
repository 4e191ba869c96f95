"""The range of sizes that a model was exported for, along one axis of one input."""

from collections.abc import Mapping
from typing import Any

from dlhub._base.errors import ArgumentError


def check_bound(name: str, bound: Mapping[str, Any], size: int) -> None:
    if size < bound["lowest"]:
        raise ArgumentError(out_of_bounds(name, bound, "lowest", str(size)))
    if bound["highest"] is not None and size > bound["highest"]:
        raise ArgumentError(out_of_bounds(name, bound, "highest", str(size)))


def out_of_bounds(name: str, bound: Mapping[str, Any], end: str, size: str) -> str:
    """The refusal of a size that is past `end`, which is "lowest" or "highest"."""
    limit = f"at {'least' if end == 'lowest' else 'most'} {bound[end]}"
    return (
        f"{name}: {bound['name']} must have {limit} elements along axis {bound['axis']}, got "
        f"{size}. Pad or split it, or export the model for a wider range"
    )
