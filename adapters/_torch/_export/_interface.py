"""The containers and constants around a program's tensors, as it takes and returns them."""

from typing import Any

from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from dlhub._base.errors import ArgumentError
from dlhub._kernels.models.structure import Node, Placeholder, describe


def describe_inputs(program: Any) -> dict[str, Node]:
    specs = program.graph_signature.input_specs
    given = [spec for spec in specs if spec.kind is InputKind.USER_INPUT]
    args, named = program.call_spec.in_spec.unflatten(_leaves("input", given))
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    positional = [name for name in names if name not in named]
    if len(positional) != len(args):
        positional = [f"args_{index}" for index in range(len(args))]
    examples = dict(zip(positional, args, strict=True)) | named
    return {name: describe(name, example) for name, example in examples.items()}


def describe_outputs(program: Any) -> Node:
    specs = program.graph_signature.output_specs
    for spec in specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            raise ArgumentError(
                f"model: the program must only compute its results, got one that also changes "
                f"{spec.target or 'some state'}. Export the module after .eval(), and return "
                "what it updates"
            )
    example = program.call_spec.out_spec.unflatten(_leaves("result", specs))
    if not any(isinstance(spec.arg, TensorArgument) for spec in specs):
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
