"""A Relax module's entry function, rewritten to take and return flat tensors."""

from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import ir, relax

from dlhub._base.dtypes import parse_dtype
from dlhub._base.errors import ArgumentError
from dlhub._compiler.signatures.names import Names
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.nodes import find, operation
from dlhub._exchange.convert import convert
from dlhub._kernels.models.structure import Node
from dlhub._libraries.manifest import Record
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.scalars import SCALAR_TYPES
from dlhub._signatures.signature import ANY_SIZE, Access, Kind, Parameter, Signature
from dlhub._signatures.sizes import Size, variables


@dataclass(frozen=True)
class Entry:
    """A module whose function `symbol` is flat, with its signature and its original nesting."""

    module: tvm.IRModule
    symbol: str
    signature: Signature
    results: Signature
    bounds: list[Record]
    inputs: dict[str, Node]
    outputs: Node


def flatten_entry(source: tvm.IRModule | relax.Function) -> Entry:
    module = tvm.IRModule({"main": source}) if isinstance(source, relax.Function) else source
    module = relax.transform.Normalize()(module).clone()
    symbol = _entry_name(module)
    function = _with_weights_bound(module[symbol])
    names, bindings, inputs = Names(), [], {}
    params: list[IrNode] = []
    for param in function.params:
        value, inputs[names(param)] = _flat_input(param, params)
        if not value.same_as(param):
            bindings.append(relax.VarBinding(param, value))
    results: list[IrNode] = []
    outputs = _flat_output(function.body.body, function.body.body.ty, results)
    if not results:
        raise ArgumentError("model: it must return a tensor, got none. Return its results")
    blocks = [relax.BindingBlock(bindings), *function.body.blocks]
    body = relax.SeqExpr(blocks, relax.Tuple([value for value, _ in results]))
    flat = relax.Function(params, body, relax.AnyType(), function.is_pure, function.attrs)
    module[symbol] = flat.with_attr("global_symbol", symbol)
    module = _with_one_entry(module, symbol)
    for variable, other in module.functions_items():
        if isinstance(other, relax.Function):
            module[variable] = _with_aligned_constants(other)
    module = relax.transform.Normalize()(module)

    function = module[symbol]
    updated = _updated_in_place(function)
    parameters = [_parameter(names, names(param), param.ty) for param in params]
    signature = [
        replace(parameter, access=Access.INOUT) if param in updated else parameter
        for param, parameter in zip(function.params, parameters, strict=True)
    ]
    known = {p.name for p in parameters if p.kind is Kind.SCALAR}
    known |= {name for p in parameters for size in _sizes(p) for name in variables(size)}
    types = [_parameter(names, names(i, f"result{i}"), ty) for i, (_, ty) in enumerate(results)]
    return Entry(
        module,
        symbol,
        _checked(signature),
        _checked([_as_result(result, known) for result in types]),
        _bounds(function, parameters),
        inputs,
        outputs,
    )


def _entry_name(module: tvm.IRModule) -> str:
    functions = {
        v.name_hint: f for v, f in module.functions_items() if isinstance(f, relax.Function)
    }
    public = [name for name in functions if "global_symbol" in functions[name].attrs]
    candidates = ["main"] if "main" in functions else public or list(functions)
    if len(candidates) != 1:
        remedy = "Pass a PrimFunc to dlhub.kernel"
        if candidates:
            remedy = f"Make a model of each, after module['main'] = module['{candidates[0]}']"
        raise ArgumentError(
            "model: the module must have a Relax function named main, or only one, got "
            f"{', '.join(candidates) or 'none'}. {remedy}"
        )
    return str(candidates[0])


def _with_one_entry(module: tvm.IRModule, symbol: str) -> tvm.IRModule:
    """The other entry points are dropped, unless this one calls them."""
    public = [
        variable
        for variable, function in module.functions_items()
        if isinstance(function, relax.Function) and "global_symbol" in function.attrs
    ]
    for variable in public:
        if variable.name_hint != symbol and not _is_called(module, variable):
            del module[variable]
    return module


def _is_called(module: tvm.IRModule, variable: ir.GlobalVar) -> bool:
    """By a reference, or by its symbol."""
    graphs = [f for _, f in module.functions_items() if isinstance(f, relax.Function)]
    names = {each.name_hint for each in find(graphs, ir.GlobalVar)}
    return variable.name_hint in names | {f.global_symbol for f in find(graphs, relax.ExternFunc)}


def _with_weights_bound(function: relax.Function) -> relax.Function:
    """TVM's importers may leave the weights as the last parameters, with their values attached."""
    if "params" in function.attrs and "num_input" in function.attrs:
        weights = list(function.params)[int(function.attrs["num_input"]) :]
        values = dict(zip(weights, function.attrs["params"], strict=False))
        function = function.without_attr("params").bind_params(values)
    return function.without_attr("num_input")


def _with_aligned_constants(function: relax.Function) -> relax.Function:
    """Compiled code assumes that weights are packed and aligned, and crashes on others."""

    def aligned(constant: ir.GenericConst) -> Expr:
        if not isinstance(constant.value, tvm_ffi.core.Tensor):
            return constant
        value = convert(constant.value, "tvm", device="cpu", readonly=True)
        return ir.GenericConst(value, constant.ty)

    return tvm_ffi.structural_map(function, (ir.GenericConst, aligned))


def _flat_input(param: ir.Var, flat: list[IrNode]) -> tuple[Expr, Node]:
    if not isinstance(param.ty, ir.TupleType):
        flat.append(param)
        return param, Node("array", len(flat) - 1)
    fields = [ir.Var(f"{param.name}_{i}", ty) for i, ty in enumerate(param.ty.fields)]
    parts = [_flat_input(field, flat) for field in fields]
    return relax.Tuple([value for value, _ in parts]), _tuple_of([node for _, node in parts])


def _flat_output(value: Expr, ty: ir.Type, flat: list[IrNode]) -> Node:
    if isinstance(ty, ir.TupleType):
        fields = [(relax.TupleGetItem(value, i), field) for i, field in enumerate(ty.fields)]
        return _tuple_of([_flat_output(*field, flat) for field in fields])
    if not isinstance(ty, relax.TensorType):
        raise ArgumentError(f"model: its results must be tensors, got {ty}. Return it as a tensor")
    flat.append((value, ty))
    return Node("array", len(flat) - 1)


def _tuple_of(children: list[Node]) -> Node:
    return Node("tuple", keys=tuple(range(len(children))), children=tuple(children))


def _parameter(names: Names, name: str, ty: ir.Type) -> Parameter:
    if isinstance(ty, ir.PrimType) and (dtype := parse_dtype(str(ty.dtype))) in SCALAR_TYPES:
        return Parameter(name, Kind.SCALAR, dtype)
    is_tensor = isinstance(ty, relax.TensorType) and ty.ndim >= 0 and ty.dtype is not None
    if not is_tensor or not (dtype := parse_dtype(str(ty.dtype.dtype))):
        raise ArgumentError(
            f"model: {name} must be a scalar, or a tensor of known dtype and rank, got {ty}. "
            "Annotate it, as in R.Tensor(('n', 4), 'float32')"
        )
    if isinstance(ty.shape, relax.ShapeExpr):
        return Parameter(name, Kind.ARRAY, dtype, tuple(map(names.size, ty.shape.values)))
    return Parameter(name, Kind.ARRAY, dtype, (ANY_SIZE,) * ty.ndim)


def _sizes(parameter: Parameter) -> list[Size]:
    return [size for size in parameter.shape if isinstance(size, Size)]


def _as_result(result: Parameter, known: set[str]) -> Parameter:
    shape = (size if known.issuperset(variables(size)) else ANY_SIZE for size in _sizes(result))
    return replace(result, access=Access.OUT, shape=tuple(shape))


def _checked(parameters: list[Parameter]) -> Signature:
    """Parsing applies the language's limits, so that a saved signature always loads."""
    return parse_signature(str(Signature(tuple(parameters))))


def _updated_in_place(function: relax.Function) -> set[IrNode]:
    calls = [call for call in find(function.body, ir.Call) if operation(call) == "call_tir_inplace"]
    return {c.args[1].fields[int(i)] for c in calls for i in c.attrs.inplace_indices if i >= 0}


def _bounds(function: relax.Function, parameters: list[Parameter]) -> list[Record]:
    lowest, highest = (
        {
            str(name): int(n)
            for name, n in (function.attrs.get(f"tir_var_{end}_bound") or {}).items()
        }
        for end in ("lower", "upper")
    )
    bounds = []
    for position, param in enumerate(function.params):
        shape = getattr(param.ty, "shape", None)
        for axis, size in enumerate(shape.values if isinstance(shape, relax.ShapeExpr) else ()):
            if isinstance(size, ir.Var) and (lowest.get(size.name) or size.name in highest):
                place = {"name": parameters[position].name, "position": position, "axis": axis}
                ends = {"lowest": lowest.get(size.name, 0), "highest": highest.get(size.name)}
                bounds.append(place | ends)
    return bounds
