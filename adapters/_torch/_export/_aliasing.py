"""The sizes at which a program's in-place updates reach the same tensors as in its export.

`reshape` and `contiguous` give a view where the strides allow it, and else a copy. torch decides
that once, for the example, when it takes the updates out of a program. But an axis of length 1 has
no stride that matters, so here `y` changes only if it has one row:

    y.t().reshape(-1).add_(1)
    return y
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from dlhub._base.errors import Error
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Shape, all_of, any_of, count, negation, same, size, static
from dlhub.adapters._torch._export._operation import aten
from dlhub.adapters._torch._export._sizes import ProgramSizes

Node: TypeAlias = Any
"""A node of a graph of torch's."""

_RESHAPES = (aten.reshape, aten.reshape_as, aten.flatten)
_PACKINGS = (aten.contiguous, aten.ravel, aten.to)


def aliasing_conditions(program: Any, sizes: ProgramSizes) -> Iterator[tuple[Node, Scalar]]:
    """For each view or copy that an update can tell apart, the condition that it stays one.

    `program` is as it was exported, with its updates.
    """
    memory = _Memory(program.graph_module)
    for node in memory.steps:
        if not _may_copy(node) or not memory.is_told_apart(node):
            continue
        given = node.args[0].meta["val"]
        if not all(map(sizes.is_known, (*given.shape, *given.stride()))):
            if _is_plainly_a_view(node):
                continue
            raise Error(
                f"model: {node.target} gives a view or a copy by sizes that depend on the data, "
                "and one side is then updated in place. Clone its result, or update out of place"
            )
        was_view = sizes.proves(_is_view(node, _in_example))
        is_view, is_empty = _is_view(node, sizes), same(count(list(map(sizes, given.shape))), 0)
        yield node, any_of(is_view if was_view else negation(is_view), is_empty)


class _Memory:
    """A graph's nodes in the order in which they run, and the one that each may be a view of."""

    def __init__(self, module: Any) -> None:
        self.steps: list[Node] = []
        self.bases: dict[Node, list[Node]] = {}
        self._add(module)

    def _add(self, module: Any) -> None:
        results: dict[Node, list[Any]] = {}
        for node in module.graph.nodes:
            inner = [each for each in node.all_input_nodes if each.op == "get_attr"]
            if isinstance(node.target, torch._ops.HigherOrderOperator) and inner:
                operands = torch.utils._pytree.tree_leaves(
                    node.args[node.args.index(inner[-1]) + 1 :]
                )
                results[node] = [
                    self._add_block(getattr(module, e.target), operands) for e in inner
                ]
            elif node.target is operator.getitem and node.args[0] in results:
                found = [each[node.args[1]] for each in results[node.args[0]]]
                self.bases[node] = [each for each in found if isinstance(each, torch.fx.Node)]
            elif node.op == "call_function":
                self.bases[node] = _viewed_by(node)
            self.steps.append(node)

    def _add_block(self, module: Any, operands: Sequence[Any]) -> list[Any]:
        """The body of a `no_grad`, an `autocast` or a `cond`. Gives its results."""
        for node, operand in zip(module.graph.find_nodes(op="placeholder"), operands, strict=False):
            self.bases[node] = [operand] if isinstance(operand, torch.fx.Node) else []
        self._add(module)
        return list(torch.utils._pytree.tree_leaves(module.graph.output_node().args[0]))

    def is_told_apart(self, node: Node) -> bool:
        """Whether its operand or its result is later written, and the other is read from then."""
        later = self.steps[self.steps.index(node) + 1 :]
        if not any(map(_written_by, later)):
            return False
        sides = self._sharing(node.args[0], without=node), self._sharing(node, without=node)
        for written, other in (sides, sides[::-1]):
            writes = (i for i, s in enumerate(later) if not written.isdisjoint(_written_by(s)))
            rest = later[next(writes, len(later)) :]
            if any(_reads_values(s) and not other.isdisjoint(s.all_input_nodes) for s in rest):
                return True
        return False

    def _sharing(self, start: Node, *, without: Node) -> set[Node]:
        """The nodes that may share memory with `start`, were `without` a copy."""
        links = [
            {view, base}
            for view, bases in self.bases.items()
            if view is not without
            for base in bases
        ]
        found = {start}
        while more := set().union(*(link for link in links if link & found)) - found:
            found |= more
        return found


def _arguments(node: Node) -> list[tuple[Any, Any]]:
    """Each parameter of an operator's schema, with its argument."""
    parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    given = dict(zip((each.name for each in parameters), node.args, strict=False)) | node.kwargs
    return [(each, given.get(each.name)) for each in parameters]


def _nodes_in(argument: Any) -> list[Node]:
    return [
        each
        for each in torch.utils._pytree.tree_leaves(argument)
        if isinstance(each, torch.fx.Node)
    ]


def _written_by(node: Node) -> list[Node]:
    return _nodes_in([x for p, x in _arguments(node) if p.alias_info and p.alias_info.is_write])


def _reads_values(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.SymInt | int)


def _viewed_by(node: Node) -> list[Node]:
    """Some operators, such as `type_as`, don't declare that they may give their operand."""
    if node.target in (operator.getitem, aten.dropout.default):
        return _nodes_in(node.args[0])
    if _is_cast(node):
        return []
    declared = _nodes_in([given for parameter, given in _arguments(node) if parameter.alias_info])
    return declared or [each for each in node.all_input_nodes if _storages(each) & _storages(node)]


def _storages(node: Node) -> set[Any]:
    examples = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return {
        x.untyped_storage()
        for x in examples
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
    }


def _named(node: Node, name: str) -> Any:
    return next((given for parameter, given in _arguments(node) if parameter.name == name), None)


def _is_cast(node: Node) -> bool:
    """Whether it is a `to` that copies whatever the strides are."""
    if getattr(node.target, "overloadpacket", None) is not aten.to:
        return False
    return bool(_named(node, "copy")) or node.meta["val"].dtype != node.args[0].meta["val"].dtype


def _may_copy(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet is aten.to:
        keeps_layout = _named(node, "memory_format") in (None, torch.preserve_format)
        return not keeps_layout and not _is_cast(node)
    return packet in (*_RESHAPES, *_PACKINGS)


def _is_plainly_a_view(node: Node) -> bool:
    given = node.args[0].meta["val"]
    is_row_major = _named(node, "memory_format") in (None, torch.contiguous_format)
    return is_row_major and torch._prims_common.is_contiguous_or_false(given)


def _in_example(number: Any) -> Scalar:
    return size(number.node.hint if isinstance(number, torch.SymInt) else number)


def _is_view(node: Node, translate: Callable[[Any], Scalar]) -> Scalar:
    """The condition under which eager torch makes no copy."""
    given = node.args[0].meta["val"]
    axes = list(range(given.ndim))
    if _named(node, "memory_format") in (torch.channels_last, torch.channels_last_3d):
        axes.append(axes.pop(1))
    shape = [translate(given.shape[axis]) for axis in axes]
    strides = [translate(given.stride(axis)) for axis in axes]
    if node.target.overloadpacket in _RESHAPES:
        return _can_be_viewed(shape, strides, list(map(translate, node.meta["val"].shape)))
    if node.target.overloadpacket is aten.to:  # it guesses a layout, which only a 1 can change
        return any_of(*(same(length, 1) for length in shape if static(length) is None))
    is_packed = (
        any_of(same(shape[axis], 1), same(strides[axis], count(shape[axis + 1 :])))
        for axis in range(given.ndim)
    )
    return all_of(*is_packed)


def _can_be_viewed(shape: Shape, strides: Shape, new_shape: Shape) -> Scalar:
    """Neighbouring axes of length over 1 must join evenly, unless the new shape parts them too."""
    conditions = []
    for outer, inner in itertools.combinations(range(len(shape)), 2):
        are_no_neighbours = [same(shape[outer], 1), same(shape[inner], 1)]
        are_no_neighbours += [negation(same(length, 1)) for length in shape[outer + 1 : inner]]
        joins = same(strides[outer], strides[inner] * shape[inner])
        parted = [same(count(shape[inner:]), count(new_shape[k:])) for k in range(len(new_shape))]
        conditions.append(any_of(*are_no_neighbours, joins, *parted))
    return all_of(*conditions)
