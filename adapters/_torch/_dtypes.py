"""torch's dtypes and DLPack's."""

from typing import Any

import torch

from dlhub._base.dtypes import DType, parse_dtype

_NAMED = {
    value: parse_dtype(str(value).removeprefix("torch."))
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
# Shell types hold one small integer in each byte and export as 8-bit. No operator takes them.
SHELLS = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in range(1, 8))
FROM_TORCH: dict[Any, DType] = {key: dtype for key, dtype in _NAMED.items() if dtype}
TO_TORCH: dict[DType, Any] = {dtype: key for key, dtype in FROM_TORCH.items() if key not in SHELLS}
