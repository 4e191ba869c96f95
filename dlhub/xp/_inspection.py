"""What the array API standard lets a function ask about its namespace."""

from typing import Any

import numpy as np

from dlhub._base.limits import MAX_RANK

_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64"),
)


class Info:
    """A kernel runs wherever its arguments are, so the only device is None."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": False,
            "data-dependent shapes": False,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> None:
        return None

    def devices(self) -> tuple[None]:
        return (None,)

    def default_dtypes(self, *, device: None = None) -> dict[str, Any]:
        """They are NumPy's, though a kernel has no complex numbers."""
        kinds = {
            "real floating": float,
            "complex floating": complex,
            "integral": int,
            "indexing": int,
        }
        return {name: np.dtype(kind) for name, kind in kinds.items()}

    def dtypes(self, *, device: None = None, kind: Any = None) -> dict[str, Any]:
        found = {name: np.dtype(name) for name in _DTYPES}
        return {name: dtype for name, dtype in found.items() if not kind or np.isdtype(dtype, kind)}
