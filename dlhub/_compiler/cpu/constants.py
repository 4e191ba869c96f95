"""A program's constant arrays as data in LLVM's IR.

While a function is scheduled and vectorized they are its last parameters, so it loads from them as
it does from any array.
"""

from tvm import tirx

from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.constants import Values, with_elements_read
from dlhub._compiler.tir.expressions import index

_COUNT = "dlhub.constants"
_DEFINITION = r"""
@{symbol}.data = linkonce_odr hidden constant [{size} x i8] c"\{escaped}", align 64
define linkonce_odr hidden ptr @{symbol}() alwaysinline {{
  ret ptr @{symbol}.data
}}
"""


def as_parameters(function: tirx.PrimFunc, texts: set[str]) -> tirx.PrimFunc:
    """`function` loading its constants from new parameters. Their IR is added to `texts`."""
    buffers: dict[str, Buffer] = {}

    def read(symbol: str, values: Values, indices: list[Expr]) -> Expr:
        if symbol not in buffers:
            shape, escaped = [*map(index, values.shape)], values.tobytes().hex("\\")
            buffers[symbol] = tirx.decl_buffer(shape, values.dtype.name, symbol, layout=None)
            texts.add(_DEFINITION.format(symbol=symbol, size=values.nbytes, escaped=escaped))
        return tirx.BufferLoad(buffers[symbol], indices)

    body = with_elements_read(function.body, read)
    if not buffers:
        return function
    parameters = [*function.params, *buffers.values()]
    loading = tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)
    return loading.with_attr(_COUNT, len(buffers))


def as_data(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` without the parameters that `as_parameters` added."""
    if not (count := int(function.attrs.get(_COUNT, 0))):
        return function
    parameters = list(function.params)
    declarations = [
        tirx.DeclBuffer(buffer, data=tirx.call_pure_extern("handle", buffer.name))
        for buffer in parameters[-count:]
    ]
    body = tirx.stmt_seq(*declarations, function.body)
    return tirx.PrimFunc(parameters[:-count], body, function.ret_type, function.attrs)
