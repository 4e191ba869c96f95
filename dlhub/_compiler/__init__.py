"""From TIR and Relax to machine code. It imports TVM's compiler, so it is imported lazily."""

from dlhub._base.environment import release_of
from dlhub._base.errors import Error, require

# Other projects, such as TileLang, put a copy of their own on the path under the same name.
if release_of(_tvm := require("tvm", extra="tvm")) < (0, 27):
    raise Error(
        f"dlhub compiles with TVM 0.27, got the TVM {_tvm.__version__} of {_tvm.__path__[0]}. "
        "Install dlhub[tvm], or compile with the project that it belongs to, as in "
        "dlhub.bridge(tilelang.compile(function), 'torch')"
    )
