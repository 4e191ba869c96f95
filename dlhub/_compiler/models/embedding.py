"""A kernel's PrimFunc in the form that a Relax graph calls: inputs first, then fresh outputs."""

from collections.abc import Collection, Sequence

from tvm import ir, tirx

from dlhub._compiler.models.fusing import kept_alone
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.nodes import dtype_of, is_buffer
from dlhub._compiler.tir.rewrites import in_root_block, with_statements


def embedded(
    function: tirx.PrimFunc,
    arrays: Collection[int],
    results: Sequence[int],
    filled: Collection[int],
) -> tirx.PrimFunc:
    """It takes the `arrays`, then the other scalars, then the `results`, each by its position.

    A result starts as the array at its position, or as zeros, unless it is `filled` anyway.
    """
    given, scalars, first = [], [], []
    for position, parameter in enumerate(function.params):
        if position in results:
            old = _like(parameter) if position in arrays else None
            given += [] if old is None else [old]
            first += [] if position in filled else [_fill(parameter, old)]
        elif is_buffer(parameter):
            given.append(parameter)
        elif position in arrays:
            given.append(holder := tirx.decl_buffer([], dtype_of(parameter), parameter.name))
            first.append(tirx.Bind(parameter, tirx.BufferLoad(holder, [])))
        else:
            scalars.append(parameter)
    body = in_root_block(with_statements(function, lambda statements: [*first, *statements]).body)
    parameters = [*given, *scalars, *(function.params[position] for position in results)]
    result = tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)
    # TVM fuses only functions that declare their buffers alike.
    return kept_alone(result.without_attr("global_symbol"))


def _like(buffer: Buffer) -> Buffer:
    return tirx.decl_buffer(list(buffer.ty.shape), dtype_of(buffer), f"{buffer.name}_before")


def _fill(buffer: Buffer, source: Buffer | None) -> Stmt:
    loops: list[Expr] = [ir.Var("i", size.ty) for size in buffer.ty.shape]
    value = tirx.const(0, dtype_of(buffer)) if source is None else tirx.BufferLoad(source, loops)
    nest = tirx.BufferStore(buffer, value, loops)
    for loop, size in reversed([*zip(loops, buffer.ty.shape, strict=True)]):
        nest = tirx.For(loop, tirx.const(0, dtype_of(loop)), size, tirx.ForKind.SERIAL, nest)
    return nest
