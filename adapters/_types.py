"""The frameworks' types, for type checkers alone. Where one isn't installed, its types are Any."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cupy import ndarray as CupyArray
    from jax import Array as JaxArray
    from torch import Tensor as TorchTensor
    from torch.nn import Module as TorchModule

    __all__ = ["CupyArray", "JaxArray", "TorchModule", "TorchTensor"]
