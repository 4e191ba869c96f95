"""A model's graph as one PrimFunc, which allocates its intermediate arrays and calls its kernels.

    def main(x):                          def main(x, result, weights):
        a = alloc_tensor([n, 8])              a = allocate([n, 8])
        linear(x, constant, a)                linear(x, weights[0], a)
        b = alloc_tensor([n, 8])              softmax(a, result)
        softmax(a, b)
        return (b,)

Its results are parameters, as a kernel's are, and `weights` points at their addresses.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import ir, relax, tirx

from dlhub._base.errors import Error
from dlhub._compiler.host.callers import FITS_CALLS, array
from dlhub._compiler.host.heap import ON_HEAP
from dlhub._compiler.models.weights import HostTensor, identity
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import are_equal, constant, index, substituted
from dlhub._compiler.tir.nodes import dtype_of, find, is_buffer, operation
from dlhub._compiler.transforms.checks.refusals import escaped, formatted
from dlhub._kernels.models.bounds import out_of_bounds
from dlhub._libraries.manifest import Record


class _Array(NamedTuple):
    """One of the graph's tensors. A reshaped one has the memory of its source."""

    memory: IrNode  # the parameter, constant or variable that first had it
    type: relax.TensorType


def caller(
    name: str, module: tvm.IRModule, entry: str, symbol: str, bounds: Sequence[Record]
) -> tuple[tirx.PrimFunc, list[HostTensor]]:
    """The function and its weights, for a graph that has been through TVM's CallTIRRewrite."""
    graph = _Graph(name, module[entry])
    inputs = [_buffer(p.name, p.ty) if _is_tensor(p) else p for p in graph.parameters]
    outputs = [_buffer(f"result{i}", each.type) for i, each in enumerate(graph.results)]
    given = [*graph.parameters, *(each.memory for each in graph.results)]
    buffers = dict(zip(given, [*inputs, *outputs], strict=True))
    own = {
        each: _buffer("between two operators", each.ty)
        for each in graph.allocated
        if each not in buffers
    }
    buffers |= own
    constants = filter(_is_tensor, find(module[entry].body, ir.GenericConst))
    weights = {identity(each.value): each.value for each in constants}
    positions = {key: index(position) for position, key in enumerate(weights)}
    addresses = ir.Var("weights", ir.PointerType(ir.PrimType("int64")))
    table = tirx.decl_buffer([index(len(weights))], "int64", "table", data_alignment=8)

    def argument(value: _Array | Expr) -> Expr:
        if not isinstance(value, _Array):
            return value
        if isinstance(value.memory, ir.GenericConst):
            address = tirx.BufferLoad(table, [positions[identity(value.memory.value)]])
            data = tirx.reinterpret("handle", address)
        else:
            data = tirx.buffer_data(buffers[value.memory])
        return array(data, list(value.type.shape.values), str(value.type.dtype))

    body = tirx.stmt_seq(
        *(check for bound in bounds for check in _checks(name, bound, inputs[bound["position"]])),
        tirx.DeclBuffer(table, data=addresses),
        *(tirx.AllocBuffer(each, {ON_HEAP: tirx.const(1, "int32")}) for each in own.values()),
        *(
            tirx.Evaluate(tirx.call_cpacked(_symbol(module, kernel), *map(argument, arguments)))
            for kernel, arguments in graph.calls
        ),
    )
    function = tirx.PrimFunc([*inputs, *outputs, addresses], body)
    return function.with_attr("global_symbol", symbol), list(weights.values())


def with_proved_calls(name: str, module: tvm.IRModule, entry: str) -> tvm.IRModule:
    """Marks each kernel whose calls all pass what it declares, whatever the sizes are."""
    fits: dict[ir.GlobalVar, bool] = {}
    for kernel, arguments in _Graph(name, module[entry]).calls:
        fits[kernel] = fits.get(kernel, True) and _fit(arguments, module[kernel].params)
    kernels = [each for _, each in module.functions_items() if isinstance(each, tirx.PrimFunc)]
    called_by_others = set(find(kernels, ir.GlobalVar))
    for kernel in fits:
        if fits[kernel] and kernel not in called_by_others:
            module[kernel] = module[kernel].with_attr(FITS_CALLS, True)
    return module


def _fit(arguments: Sequence[_Array | Expr], parameters: Sequence[Expr]) -> bool:
    if len(arguments) != len(parameters):
        return False
    sizes: list[tuple[Expr, Expr]] = []  # each as it is declared, and as it is passed
    for parameter, argument in zip(parameters, arguments, strict=True):
        if not isinstance(argument, _Array):
            if is_buffer(parameter) or not dtype_of(parameter) == dtype_of(argument) == "int64":
                return False
            sizes.append((parameter, argument))
        elif _takes(parameter, argument.type):
            sizes += zip(parameter.ty.shape, argument.type.shape.values, strict=True)
        else:
            return False
    values = {declared: passed for declared, passed in sizes if isinstance(declared, ir.Var)}
    return all(dtype_of(each) == "int64" for each in [*values, *values.values()]) and all(
        are_equal(substituted(declared, values), passed) for declared, passed in sizes
    )


def _takes(parameter: Expr, array: relax.TensorType) -> bool:
    """Whether it is a packed buffer of that dtype and rank."""
    return (
        is_buffer(parameter)
        and (dtype_of(parameter), len(parameter.ty.shape)) == (str(array.dtype), array.ndim)
        and not parameter.ty.strides
        and constant(parameter.ty.elem_offset) == 0
    )


class _Graph:
    """A Relax function's allocations and calls, with its tuples and aliases resolved."""

    def __init__(self, name: str, function: relax.Function) -> None:
        self._name, self.parameters = name, list(function.params)
        self._values: dict[IrNode, Any] = {
            p: _Array(p, p.ty) for p in filter(_is_tensor, self.parameters)
        }
        self.allocated: list[ir.Var] = []
        self.calls: list[tuple[ir.GlobalVar, list[_Array | Expr]]] = []
        for block in function.body.blocks:
            for binding in block.bindings:
                self._values[binding.var] = self._bound(binding.var, binding.value)
        self.results: list[_Array] = self._value(function.body.body)

    def _bound(self, variable: ir.Var, value: Expr) -> Any:
        if operation(value) == "alloc_tensor":
            self.allocated.append(variable)
            return _Array(variable, variable.ty)
        if operation(value) == "reshape":
            return self._value(value.args[0])._replace(type=variable.ty)
        if isinstance(value, ir.Call) and isinstance(value.op, ir.GlobalVar):
            return self.calls.append((value.op, [x for a in value.args for x in self._passed(a)]))
        if isinstance(value, ir.Call) and not isinstance(value.ty, ir.PrimType):
            raise unsupported(self._name, str(value.op.name if operation(value) else value.op))
        return self._value(value)

    def _passed(self, argument: Expr) -> list[_Array | Expr]:
        is_shape = isinstance(argument, relax.ShapeExpr)
        return list(argument.values) if is_shape else [self._value(argument)]

    def _value(self, value: Expr) -> Any:
        if isinstance(value, ir.Tuple):
            return list(map(self._value, value.fields))
        if isinstance(value, ir.TupleGetItem):
            return self._value(value.tuple_value)[value.index]
        if isinstance(value, ir.GenericConst):
            return _Array(value, value.ty)
        return self._values.get(value, value)


def unsupported(name: str, operator: str) -> Error:
    return Error(
        f"{name}: Relax can't compile the operator {operator} for these operands. Write it with "
        "other operators, or give them known shapes"
    )


def _is_tensor(value: Expr) -> bool:
    return isinstance(value.ty, relax.TensorType)


def _buffer(name: str, type_: relax.TensorType) -> Buffer:
    return tirx.decl_buffer(list(type_.shape.values), str(type_.dtype), name)


def _symbol(module: tvm.IRModule, kernel: ir.GlobalVar) -> str:
    return str(module[kernel].attrs["global_symbol"])


def _checks(name: str, bound: Record, buffer: Buffer) -> list[Stmt]:
    size = buffer.ty.shape[bound["axis"]]
    limits = {"lowest": size >= bound["lowest"]} if bound["lowest"] else {}
    limits |= {} if bound["highest"] is None else {"highest": size <= bound["highest"]}
    return [
        formatted(holds, out_of_bounds(escaped(name), bound, end, "%lld"), [size])
        for end, holds in limits.items()
    ]
