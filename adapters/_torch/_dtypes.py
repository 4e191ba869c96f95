"""torch's dtypes and DLPack's."""

import torch

from dlhub._base.dtypes import DType, parse_dtype

_NAMED = {
    value: parse_dtype(str(value).removeprefix("torch."))
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
# Shell types hold one small integer in each byte and export as 8-bit. No operator takes them.
SHELLS = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in range(1, 8))
FROM_TORCH: dict[torch.dtype, DType] = {key: dtype for key, dtype in _NAMED.items() if dtype}
TO_TORCH: dict[DType, torch.dtype] = {
    dtype: key for key, dtype in FROM_TORCH.items() if key not in SHELLS
}
