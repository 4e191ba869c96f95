"""From a torch.export program to Relax, through TVM's importer."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import tvm
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from dlhub._base.aliases import Array
from dlhub._base.errors import ArgumentError, Error
from dlhub._compiler.analysis.aliases import IrNode
from dlhub._compiler.models.progress import Progress
from dlhub._compiler.targets import compiling, detail
from dlhub._exchange.convert import convert
from dlhub.kernels._models._structure import Node, Placeholder, describe

# torch traces as if every dynamic size were at least this, and then allows smaller ones too.
_TRACED_MINIMUM = 2
# TVM computes this product in float32, and then can't add a half-precision bias to it.
_WIDENED = ("addmm.default",)
_SIZE_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


def import_program(source: ExportedProgram) -> tuple[tvm.IRModule, tuple[dict[str, Node], Node]]:
    """The module, whose entry is flat, and the structures of its inputs and its results."""
    with Progress("importing a torch program") as progress:
        progress.stage = "decomposing operators"
        try:
            program = source.run_decompositions()  # a copy, so it may be edited
        except Exception as error:
            raise Error(
                f"model: torch can't decompose the program: {detail(error)}\n"
                "Write the module without what it objects to"
            ) from error
        inputs, outputs = _inputs(source, program), _outputs(program)
        progress.stage = "translating to Relax"
        importer = _Importer()
        importer.check_operators(program.graph_module)
        with compiling("model", tvm.target.Target("llvm")):
            module = importer.from_exported_program(program, False, False, False, None)
    main = module["main"]
    lowest = main.attrs.get("tir_var_lower_bound") or {}
    bounds = {name: size for name, size in lowest.items() if size > _TRACED_MINIMUM}
    module["main"] = main.with_attr("tir_var_lower_bound", bounds)
    return module, (inputs, outputs)


def _inputs(source: ExportedProgram, program: ExportedProgram) -> dict[str, Node]:
    specs = program.graph_signature.input_specs
    given = [spec for spec in specs if spec.kind is InputKind.USER_INPUT]
    args, named = program.call_spec.in_spec.unflatten(_leaves("input", given))
    for spec in given:  # a constant is baked into the graph, and TVM can't take it
        if isinstance(spec.arg, ConstantArgument):
            specs.remove(spec)
            for node in program.graph.find_nodes(op="placeholder"):
                if node.name == spec.arg.name:
                    program.graph.erase_node(node)
    names = source.module_call_graph[0].signature.forward_arg_names or ()
    positional = [name for name in names if name not in named]
    if len(positional) != len(args):
        positional = [f"args_{index}" for index in range(len(args))]
    examples = dict(zip(positional, args, strict=True)) | named
    return {name: describe(name, example) for name, example in examples.items()}


def _outputs(program: ExportedProgram) -> Node:
    specs = program.graph_signature.output_specs
    for spec in specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            raise ArgumentError(
                f"model: the program must only compute its results, got one that also changes "
                f"{spec.target or 'some state'}. Export the module after .eval(), and return "
                "what it updates"
            )
    example = program.call_spec.out_spec.unflatten(_leaves("result", specs))
    is_tensor = [isinstance(spec.arg, TensorArgument) for spec in specs]
    output = program.graph.output_node()
    output.args = (tuple(v for v, keep in zip(output.args[0], is_tensor, strict=True) if keep),)
    specs[:] = [spec for spec, keep in zip(specs, is_tensor, strict=True) if keep]
    if not specs:
        raise ArgumentError("model: it must return a tensor, got none. Return its results")
    return describe("the result", example)


def _leaves(role: str, specs: list[Any]) -> list[Any]:
    leaves: list[Any] = []
    for spec in specs:
        if isinstance(spec.arg, TensorArgument):
            leaves.append(Placeholder(sum(isinstance(leaf, Placeholder) for leaf in leaves)))
        elif isinstance(spec.arg, ConstantArgument):
            leaves.append(spec.arg.value)
        else:
            raise ArgumentError(
                f"model: each {role} must be a tensor or a constant, got {spec.arg.name}, a "
                f"{type(spec.arg).__name__.removesuffix('Argument')}. Make it a tensor"
            )
    return leaves


class _Importer(ExportedProgramImporter):
    """Holds each of TVM's results to the type that torch worked out for it."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, Any] = {}
        for name in _WIDENED:
            self.convert_map[name] = functools.partial(self._in_float32, self.convert_map[name])
        for name, translate in self.convert_map.items():
            self.convert_map[name] = functools.partial(self._translate, translate)

    def check_operators(self, graph_module: torch.fx.GraphModule) -> None:
        graphs = [m.graph for m in graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
        calls = [node.target for g in graphs for node in g.nodes if node.op == "call_function"]
        if lacking := sorted({str(op) for op in calls if op.__name__ not in self.convert_map}):
            raise Error(
                f"model: Relax has no operator for {', '.join(lacking)}. Write the module with "
                "other operators, or leave that part in torch"
            )

    @staticmethod
    def _convert_pytorch_tensor_to_tvm(weight: torch.Tensor) -> Array:
        """A copy: aligned wherever the original lies, and unchanged by further training."""
        return convert(weight.detach().to_dense(), "tvm", device="cpu", copy=True)

    def create_input_vars(self, program: ExportedProgram) -> Any:
        weights, inputs, ranges = super().create_input_vars(program)
        sizes = [size for variable in inputs.values() for size in variable.ty.shape.values]
        self._sizes = {size.name: size for size in sizes if isinstance(size, tvm.ir.Var)}
        return weights, inputs, ranges

    def _in_float32(
        self, translate: Callable[[torch.fx.Node], IrNode], node: torch.fx.Node
    ) -> IrNode:
        if node.meta["val"].dtype not in (torch.float16, torch.bfloat16):
            return translate(node)
        operands = {source: self.env[source] for source in node.all_input_nodes}
        for source, operand in operands.items():
            self.env[source] = self.block_builder.emit(relax.op.astype(operand, "float32"))
        result = translate(node)
        self.env.update(operands)
        return result

    def _translate(
        self, translate: Callable[[torch.fx.Node], IrNode], node: torch.fx.Node
    ) -> IrNode:
        try:
            result = translate(node)
        except Exception as error:
            raise Error(
                f"model: Relax can't translate {node.target} as it is used here ({detail(error)}). "
                "Write the module with other operators, or export it with static sizes"
            ) from error
        expected = node.meta.get("val")
        if not isinstance(expected, torch.Tensor) or not isinstance(result, tvm.ir.Expr):
            return result
        result = self.block_builder.normalize(result)
        if not isinstance(result.ty, relax.TensorType):
            return result
        dtype = self._convert_data_type(expected.dtype)
        if str(result.ty.dtype.dtype) != dtype:
            result = self.block_builder.emit(relax.op.astype(result, dtype))
        # TVM loses track of dynamic sizes, and can't compile what follows. The VM checks these.
        shape = [
            self._size(s.node.expr if isinstance(s, torch.SymInt) else s) for s in expected.shape
        ]
        if all(size is not None for size in shape):
            wanted = relax.TensorType(shape, dtype)
            if (
                relax.analysis.type_base_check(wanted, result.ty)
                != relax.analysis.BaseCheckResult.PASS
            ):
                # By way of no shape: TVM recurses for ever on learning that n is min(n, 512).
                for ty in (relax.TensorType(ndim=len(shape), dtype=dtype), wanted):
                    result = self.block_builder.match_cast(result, ty)
        return result

    def _size(self, size: Any) -> Any:
        """A size of torch's in terms of the inputs' sizes; None if it can't be said in them."""
        if isinstance(size, int) or size.is_Integer:
            return tvm.tirx.const(int(size), "int64")
        if size.is_Symbol:
            return self._sizes.get(size.name)
        combine = _SIZE_OPERATORS.get(type(size).__name__)
        operands = [self._size(operand) for operand in size.args]
        if combine is None or any(operand is None for operand in operands):
            return None
        return functools.reduce(combine, operands)
