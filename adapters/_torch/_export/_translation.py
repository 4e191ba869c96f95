"""Walks a decomposed program, and applies each operator's rule."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from dlhub._base.errors import Error
from dlhub._compiler.ops.creation import full
from dlhub._compiler.ops.scalars import cast, dtype_of
from dlhub._compiler.ops.shapes import Tensor, compute, is_tensor, static
from dlhub._compiler.ops.sizes import condition_text
from dlhub._compiler.ops.views import reshape
from dlhub._compiler.targets import detail
from dlhub.adapters._torch._dtypes import FROM_TORCH
from dlhub.adapters._torch._export import operators  # noqa: F401 (it fills RULES)
from dlhub.adapters._torch._export._aliasing import aliasing_conditions
from dlhub.adapters._torch._export._operation import RULES, Operation, ProgramBuilder
from dlhub.adapters._torch._export._promotion import dtype_name
from dlhub.adapters._torch._export._sizes import SYMBOLIC, ProgramSizes

# Arguments that the result's type already reflects, or that don't change a value.
_INERT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_COND = torch.ops.higher_order.cond
_WITH_EFFECTS = torch.ops.higher_order.with_effects
_RANDOM = torch.Tag.nondeterministic_seeded


def translate(program: Any, graph: Any, source: Any) -> Any:
    """A Relax module whose `main` takes the program's input tensors and returns its results.

    `program` and `graph` are what `decomposed` has made of `source`.
    """
    sizes = ProgramSizes(program)
    builder = ProgramBuilder(sizes)
    nodes = graph.find_nodes(op="placeholder")
    specs = dict(zip(nodes, program.graph_signature.input_specs, strict=True))
    examples = {
        node.name: node.meta["val"]
        for node, spec in specs.items()
        if spec.kind is InputKind.USER_INPUT and isinstance(node.meta["val"], torch.Tensor)
    }
    params = {
        name: builder.parameter(name, shape, dtype_name(examples[name].dtype))
        for name, shape in sizes.declare(examples).items()
    }
    weights = program.state_dict | program.constants

    def argument(node: Any, spec: Any) -> Any:
        if node.name in params:
            return params[node.name]
        is_weight = spec.kind is not InputKind.USER_INPUT and node.users
        return builder.constant(weights[spec.target]) if is_weight else node.meta["val"]

    def body() -> list[Tensor]:
        for condition in sizes.assumptions():
            builder.require(
                condition,
                f"model: it was exported for sizes with {condition_text(condition)}, got others. "
                "Pad the inputs, or export it again with an example of such sizes",
            )
        for node, condition in aliasing_conditions(source, sizes):
            builder.require(
                condition,
                f"model: it updates a tensor in place after {node.target}, which gives a view at "
                "some sizes and a copy at others, got sizes that differ from the example's in "
                "that. Clone that result, or export it again with an example of such sizes",
            )
        arguments = [argument(node, spec) for node, spec in specs.items()]
        results = _run(builder, graph, arguments)
        return list(filter(is_tensor, results))

    return builder.module(body)


def check_operators(graph: Any) -> None:
    """Refuse a decomposed graph whose operators or dtypes have no rule."""
    nodes = list(_all_nodes(graph))
    lacking = [
        node
        for node in nodes
        if node.op == "call_function"
        and node.target not in (*RULES, _COND, operator.getitem)
        and not _is_arithmetic(node)
    ]
    if random := [node for node in lacking if _RANDOM in getattr(node.target, "tags", ())]:
        raise Error(
            f"model: it must be deterministic, got {_listed(random)}, which draws random numbers. "
            "Export the module after .eval(), or pass the random numbers as an input"
        )
    for node in nodes:
        for example in torch.utils._pytree.tree_leaves(node.meta.get("val")):
            is_used = isinstance(example, torch.Tensor) and node.users
            if is_used and (example.is_complex() or example.dtype not in FROM_TORCH):
                raise Error(
                    f"model: its tensors must hold real numbers, got {dtype_name(example.dtype)} "
                    f"from {node.target}. Keep the parts in real tensors, or leave that step in "
                    "torch"
                )
    if lacking:
        raise Error(
            f"model: Relax has no operator for {_listed(lacking)}. Write the module with other "
            "operators, or leave that part in torch"
        )


def _all_nodes(graph: Any) -> Iterator[Any]:
    """Those of the branches in it too."""
    for node in graph.nodes:
        yield node
        inner = node.op == "get_attr" and getattr(graph.owning_module, node.target)
        if isinstance(inner, torch.fx.GraphModule):
            yield from _all_nodes(inner.graph)


def _listed(nodes: Sequence[Any]) -> str:
    """Their operators, each with the one that it was decomposed from."""

    def named(node: Any) -> str:
        own = node.args[1] if node.target is _WITH_EFFECTS else node.target
        written = node.meta.get("original_aten") or own
        return str(own) if str(written) in (str(own), str(node.target)) else f"{own} (in {written})"

    return ", ".join(sorted(set(map(named, nodes))))


def _is_arithmetic(node: Any) -> bool:
    """Whether it computes a number from sizes, for which torch then has the formula."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    return is_number and node.target not in (*RULES, operator.getitem)


def _run(builder: ProgramBuilder, graph: Any, arguments: Sequence[Any]) -> list[Any]:
    """Emit a graph, and give its results."""
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))

    def value(node: Any) -> Any:
        if node in values:
            return values[node]
        number = node.meta["val"]
        return builder.sizes(number) if isinstance(number, SYMBOLIC) else number

    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = getattr(graph.owning_module, node.target)
        elif node.op == "call_function" and not _is_arithmetic(node):
            args, named = torch.fx.node.map_arg((node.args, node.kwargs), value)
            if node.target is operator.getitem:
                values[node] = args[0][args[1]]
            elif node.target is _COND:
                values[node] = _choose(Operation(builder, node), *args)
            else:
                values[node] = _apply(Operation(builder, node), args, named)
    return list(torch.fx.node.map_arg(graph.output_node().args[0], value))


def _choose(op: Operation, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """`torch.cond`."""
    builder = op.builder
    if is_tensor(condition):
        condition = condition(*[0] * condition.ndim)
    chosen = builder.choice(
        compute((), lambda: cast(condition, "bool"), "condition"),
        lambda: _run(builder, if_true.graph, operands),
        lambda: _run(builder, if_false.graph, operands),
    )
    results = []
    for position, example in enumerate(op.examples):
        shape = [builder.sizes(n) if builder.sizes.is_known(n) else None for n in example.shape]
        results.append(builder.with_shape(chosen[position], shape))
        _learn_sizes(op, position, results[-1])
    return results


def _apply(op: Operation, args: Sequence[Any], named: dict[str, Any]) -> Any:
    """The value of the node: a tensor, a list of them, a number or nothing."""
    is_list = isinstance(op.node.meta.get("val"), tuple | list)
    used = [user.args[1] for user in op.node.users] if is_list else [0]
    empty = {position: _empty(op, position) for position in used}
    if any(tensor is None for tensor in empty.values()):
        returned = _call_rule(op, args, named)
        if not is_list and not is_tensor(returned):
            op.sizes.learn(op.examples[0], returned)
            return returned
        parts = returned if is_list else [returned]
        empty = {i: parts[i] if tensor is None else tensor for i, tensor in empty.items()}
    results = dict(zip(empty, op.builder.stored(op.name, list(empty.values())), strict=True))
    for position, tensor in results.items():
        _learn_sizes(op, position, tensor)
        if dtype_of(tensor) != op.dtype_of(position):
            op.refuse(f"for a result of {op.dtype_of(position)}", "Cast its operands first")
        for length in op.shape_of(position):  # torch's formula may hold only from 2 up
            op.require(length >= 0, "longer axes")
        results[position] = reshape(op, tensor, op.shape_of(position))
    return results if is_list else results[0]


def _call_rule(op: Operation, args: Sequence[Any], named: dict[str, Any]) -> Any:
    """A rule is given every argument that can change a value, so it can't overlook one."""
    arguments = [
        args[position] if position < len(args) else named.get(each.name, each.default_value)
        for position, each in enumerate(op.node.target._schema.arguments)
        if each.name not in _INERT
    ]
    try:
        return RULES[op.node.target](op, *arguments)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"model: Relax can't translate {op.node.target} as it is used here ({detail(error)}). "
            "Write the module with other operators, or leave that part in torch"
        ) from error


def _empty(op: Operation, position: int) -> Tensor | None:
    """A result that never has an element, so that no rule needs to handle that."""
    example = op.examples[position]
    if not isinstance(example, torch.Tensor) or not all(map(op.sizes.is_known, example.shape)):
        return None
    shape = op.shape_of(position)
    return full(op, shape, 0, dtype=op.dtype_of(position)) if 0 in map(static, shape) else None


def _learn_sizes(op: Operation, position: int, tensor: Tensor) -> None:
    for length, value in zip(op.examples[position].shape, tensor.shape, strict=False):
        op.sizes.learn(length, value)
