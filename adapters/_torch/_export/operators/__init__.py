"""The rules, one module for each family of operators. Importing a module registers its rules."""

from dlhub.adapters._torch._export.operators import (  # noqa: F401
    _creation,
    _data_dependent,
    _elementwise,
    _groups,
    _indexing,
    _kernels,
    _normalization,
    _ordering,
    _pooling,
    _products,
    _reductions,
    _resampling,
    _scatters,
    _views,
)
