"""The precision that a traced function computes in: that of its Python floats, and of half types.

te gives a Python float the type float32, and a half type's arithmetic that half type. These passes
go by what the function means instead. They tell the author's casts, which always round, from those
that TVM has added to make two operands alike.
"""

from collections.abc import Collection

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.arithmetic.sealing import register
from dlhub._compiler.arithmetic.terms import converted
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.dtypes import is_narrow_float, working_dtype
from dlhub._compiler.tir.expressions import COMPARISONS, substituted
from dlhub._compiler.tir.nodes import (
    buffers_in,
    children,
    dtype_of,
    find,
    is_buffer,
    is_float,
    is_math,
    operation,
    variables_in,
    with_children,
)

_WRITTEN_CAST = register("dlhub.written_cast")
_OF_PYTHON = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)


def written_cast(value: Expr, dtype: str) -> Expr:
    """A cast that the author wrote. TVM drops one to the type that it takes a value to have."""
    return ir.Call(_WRITTEN_CAST, [value], ret_ty=dtype)


def with_precision(
    function: tirx.PrimFunc, python_floats: Collection[Expr], sizes: Collection[Expr]
) -> tirx.PrimFunc:
    """A traced function, whose outputs are only stored to, in the precision that it means.

    `python_floats` are the scalar parameters that no signature gives a type.
    """
    return _in_float32(_PythonFloats(python_floats, sizes).applied(function))


class _PythonFloats:
    """Python floats keep their 53 bits among themselves, and where they join a float64."""

    def __init__(self, scalars: Collection[Expr], sizes: Collection[Expr]) -> None:
        self._exact = {x: ir.Var(x.name, "float64") for x in scalars if dtype_of(x) == "float32"}
        self._fixed = {*sizes, *self._exact, *self._exact.values()}

    def applied(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        kinds = (tirx.Cast, *_OF_PYTHON, *COMPARISONS)
        function = tvm_ffi.structural_map(function, (kinds, self._changed), order="pre")
        used = variables_in(body := function.body)
        wide = {old: new for old, new in self._exact.items() if new in used}
        body = substituted(body, {old: tirx.Cast("float32", new) for old, new in wide.items()})
        parameters = [wide.get(parameter, parameter) for parameter in function.params]
        return tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)

    def _changed(self, node: Expr) -> Expr:
        operands = children(node)
        if not all(map(self._is_weak, operands)):
            return node
        if isinstance(node, tirx.Cast):
            return self._in_float64(node.value) if dtype_of(node) == "float64" else node
        # A function of the sizes is left in float32, where it has a form for vectors.
        if find(operands, ir.Call):
            return node
        if isinstance(node, COMPARISONS):
            return type(node)(*map(self._in_float64, operands))
        is_pythons = self._fixed.issuperset(find(node, ir.Var))
        return tirx.Cast("float32", self._in_float64(node)) if is_pythons else node

    def _is_weak(self, node: Expr) -> bool:
        """Whether it is a float32 only because nothing has given it another type."""
        pending = [node]
        for each in pending:
            if dtype_of(each) != "float32":
                return False
            if isinstance(each, tirx.Cast):
                if is_float(each.value) and not isinstance(each.value, tirx.FloatImm):
                    return False
            elif isinstance(each, tirx.FloatImm) or each in self._exact:
                continue
            elif operands := _value_operands(each):
                pending += operands
            else:
                return False
        return True

    def _in_float64(self, node: Expr) -> Expr:
        if isinstance(node, tirx.FloatImm):
            return tirx.const(node.value, "float64")  # TVM keeps all of a constant's digits
        if isinstance(node, tirx.Cast):
            return converted(node.value, "float64")
        if node in self._exact:
            return self._exact[node]
        parts, values = children(node), _value_operands(node)
        return with_children(node, [*parts[: -len(values)], *map(self._in_float64, values)])


def _value_operands(node: Expr) -> list[Expr]:
    """The operands that an operation takes its type from."""
    if isinstance(node, tirx.Select) or operation(node) == "if_then_else":
        return children(node)[1:]
    is_operation = isinstance(node, (*_OF_PYTHON, tirx.Min, tirx.Max)) or is_math(node)
    return children(node) if is_operation else []


def _in_float32(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Narrow floats are widened when they are read, and rounded only at casts and outputs."""
    wide: dict[Expr, Expr] = {
        buffer: _like(buffer, working_dtype(dtype_of(buffer)))
        for buffer in _private_buffers(function)
        if is_narrow_float(dtype_of(buffer))
    }
    names = [node.var for node in find(function.body, tirx.Bind, tirx.Let)]
    wide |= {x: ir.Var(x.name, "float32") for x in names if is_narrow_float(dtype_of(x))}
    if not any(
        map(is_narrow_float, map(dtype_of, find(function.body, ir.Var, ir.Call, tirx.Cast)))
    ):
        return tvm_ffi.structural_map(function, (ir.Call, _as_plain_cast))

    def stored(store: Stmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        buffer = wide.get(store.buffer, store.buffer)
        value = converted(mutator.mutate(store.value), dtype_of(buffer))
        return tirx.BufferStore(buffer, value, mutator.mutate(store.indices))

    def computed(old: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
        if isinstance(old, ir.Var):
            return wide[old] if old in wide else old if is_buffer(old) else _widened(old)
        node, dtype = mutator.default_mutate(old), dtype_of(old)
        if isinstance(old, tirx.Cast) or _is_written_cast(old):
            (value,) = children(node)
            if is_narrow_float(dtype) and not is_float(value):
                value = converted(value, "float32")
                # A count that TVM has cast to meet a half type isn't rounded.
                dtype = dtype if _is_written_cast(old) else "float32"
            return _widened(converted(value, dtype))
        if isinstance(old, ir.Call) and not _value_operands(old):  # it takes the types that it took
            pairs = zip(node.args, old.args, strict=True)
            arguments = [_narrowed(argument, before) for argument, before in pairs]
            return _widened(ir.Call(old.op, arguments, old.attrs, ret_ty=old.ty))
        if not is_narrow_float(dtype):
            return node
        if isinstance(old, ir.TensorLoad):
            return _widened(tirx.BufferLoad(node.source, node.indices))
        if isinstance(old, tirx.FloatImm):
            return tirx.const(old.value, "float32")
        if isinstance(old, ir.Call):
            return ir.Call(old.op, node.args, ret_ty="float32")
        is_let = isinstance(old, tirx.Let)
        return type(old)(*([node.var, node.value, node.body] if is_let else children(node)))

    callbacks = [(tirx.BufferStore, stored), (ir.Expr, computed)]
    return function.with_body(tvm_ffi.structural_mutate(function.body, callbacks))


def _private_buffers(function: tirx.PrimFunc) -> set[Buffer]:
    """Those that it allocates, and reaches only by loads and stores."""
    calls = find(function.body, ir.Call)
    passed = [each for call in calls for each in call.args if is_buffer(each)]
    passed += buffers_in([call for call in calls if operation(call) == "address_of"])
    passed += buffers_in(find(function.body, s_tir.MatchBufferRegion, tirx.DeclBuffer))
    return set(buffers_in(function.body)) - {*function.params, *passed}


def _like(buffer: Buffer, dtype: str) -> Buffer:
    kind = buffer.ty
    return tirx.decl_buffer(kind.shape, dtype, buffer.name, scope=kind.storage_scope)


def _is_written_cast(node: IrNode) -> bool:
    return isinstance(node, ir.Call) and bool(node.op.same_as(_WRITTEN_CAST))


def _as_plain_cast(call: Expr) -> Expr:
    return converted(call.args[0], dtype_of(call)) if _is_written_cast(call) else call


def _widened(value: Expr) -> Expr:
    return converted(value, "float32") if is_narrow_float(dtype_of(value)) else value


def _narrowed(value: Expr, before: Expr) -> Expr:
    """An operand of a foreign function, in the type that it had `before`."""
    if is_buffer(before) or not is_narrow_float(dtype := dtype_of(before)):
        return value
    is_widened = isinstance(value, tirx.Cast) and dtype_of(value.value) == dtype
    return value.value if is_widened else converted(value, dtype)
