"""The ways to cut a dataflow into pieces that need nothing of each other, as shards are.

    total[i] = sum(x[i, k] * x[i, k] for k in range(d))
    y[i, j] = x[i, j] * rsqrt(total[i] / d)

Each index that is a loop's variable alone ties that loop to that axis of the buffer. Here that
makes two groups. One has `i` and the first axes of `x`, `total` and `y`: every stage runs along it
one position at a time, so it is a split. The other has `j`, `k` and the second axes. Cutting it
would leave each piece with a part of `total`, which `rsqrt` can't use, so it is not.

A part of a sum may still reach an output, if nothing is done to it but scaling and more summing.
The pieces' outputs are then added up. That is how a weight gets its gradient from a split batch.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.stages import Axis, Stage, extents_of
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import INDEX, is_constant, loads_in, same
from dlhub._compiler.tir.nodes import (
    children,
    dtype_of,
    is_buffer,
    is_choice,
    is_float,
    scalars_in,
)
from dlhub._compiler.transforms.gradients.dataflow import Dataflow, shape_of
from dlhub._compiler.transforms.gradients.terms import Loops, Term
from dlhub._kernels.derivations import Split

Member = tuple[Buffer | Stage, Hashable]
"""An axis of a buffer, or a loop of a stage."""
Group = frozenset[Member]


def splits_of(flow: Dataflow) -> dict[Group, Split]:
    """Each split, by the axes and loops that it cuts."""
    stages, found = flow.runnable_stages_for(flow.outputs.values()), {}
    for group in _groups(stages, flow):
        inputs, outputs = (_axes_in(group, buffers) for buffers in (flow.inputs, flow.outputs))
        sums = _PartialSums(flow, group)
        if inputs and _cuts_each_once(group) and all(map(sums.admit, stages)):
            summed = tuple(i for i, buffer in flow.outputs.items() if buffer in sums.buffers)
            is_free = _is_free(flow, stages, group)
            shared = sums.buffers.union(owner for owner, _ in group)
            numbers = frozenset(i for i, s in enumerate(stages) if {s, s.buffer} & shared)
            found[group] = Split(inputs, outputs, summed, sums.are_rescaled, is_free, numbers)
    return dict(sorted(found.items(), key=lambda item: item[1]))


def for_pieces(flow: Dataflow) -> Dataflow:
    """The same dataflow with a size of its own for each split, so that it runs on any piece.

    Where a value uses a split's old size, as a mean does, it goes on using the whole one.
    """
    sizes: dict[Member, Expr] = {}
    for number, group in enumerate(splits_of(flow)):
        sizes |= dict.fromkeys(group, ir.Var(f"piece{number}", INDEX))

    def resized(like: Buffer, cut_as: Buffer) -> Buffer:
        if not is_buffer(like):
            return like
        shape = [sizes.get((cut_as, axis), size) for axis, size in enumerate(shape_of(like))]
        return tirx.decl_buffer(shape, dtype_of(like), like.name)

    stages = flow.runnable_stages_for(flow.outputs.values())
    new = {
        each: resized(each, each) for each in [*flow.inputs.values(), *(s.buffer for s in stages)]
    }

    def cut(stage: Stage) -> Stage:
        def resized(axes: Iterable[Axis]) -> tuple[Axis, ...]:
            return tuple(Axis(a.var, sizes.get((stage, a.var), a.extent)) for a in axes)

        piece = stage.substituted(new)
        reduction = piece.reduction and replace(piece.reduction, axes=resized(stage.reduced))
        return replace(piece, axes=resized(stage.axes), reduction=reduction)

    return Dataflow(
        inputs={position: new[each] for position, each in flow.inputs.items()},
        outputs={position: new[each] for position, each in flow.outputs.items()},
        declared={i: resized(flow.declared[i], each) for i, each in flow.outputs.items()},
        sizes=flow.sizes,
        checks=flow.checks,
        steps=list(map(cut, stages)),
    )


def _groups(stages: list[Stage], flow: Dataflow) -> Iterator[Group]:
    """The axes and loops that are tied together, except where one of them must stay whole."""
    ties, whole = defaultdict[Member, set[Member]](set), set[Member]()
    for stage in stages:
        loops, computed = _loops(stage), [*stage.expressions, *stage.conditions]
        for access in [stage.element, *stage.loads]:
            buffer, indices = access.source, access.indices
            for axis, (index, size) in enumerate(zip(indices, shape_of(buffer), strict=True)):
                if isinstance(index, ir.Var) and same(loops.get(index), size):
                    ties[stage, index].add((buffer, axis))
                    ties[buffer, axis].add((stage, index))
                else:
                    whole.add((buffer, axis))
                    computed.append(index)
        # A piece doesn't know where it starts, so a loop's variable may serve only as an index.
        whole.update((stage, loop) for loop in _outside_loads([*computed, *loops.values()]))
        if stage in flow.obstacles:
            whole.update((stage, axis.var) for axis in stage.reduced)
    seen = set[Member]()
    for buffer in flow.inputs.values():
        for start in ((buffer, axis) for axis in range(len(shape_of(buffer)))):
            group, pending = set[Member](), list[Member]([] if start in seen else [start])
            while pending:
                group.add(member := pending.pop())
                pending += ties[member] - group
            seen |= group
            if group and group.isdisjoint(whole):
                yield frozenset(group)


def _loops(stage: Stage) -> Loops:
    return extents_of((*stage.axes, *stage.reduced))


def _outside_loads(roots: Collection[Expr]) -> set[Expr]:
    """The variables in the expressions, not counting those in the indices of loads."""
    seen, pending = set[Expr](), list(roots)
    while pending:
        if (node := pending.pop()) not in seen and not isinstance(node, ir.TensorLoad):
            seen.add(node)
            pending += children(node)
    return {node for node in seen if isinstance(node, ir.Var)}


def _axes_in(group: Group, buffers: dict[int, Expr]) -> tuple[tuple[int, int], ...]:
    return tuple(
        (position, axis)
        for position, buffer in buffers.items()
        for axis in range(len(shape_of(buffer)))
        if (buffer, axis) in group
    )


def _cuts_each_once(group: Group) -> bool:
    """Two axes of one buffer, or two loops of one stage, would pair each piece with the others."""
    return len({owner for owner, _ in group}) == len(group)


def _is_free(flow: Dataflow, stages: list[Stage], group: Group) -> bool:
    """Whether the group's size is a variable that means nothing else."""
    sizes: dict[Member, Expr] = {}
    for buffer in [*flow.inputs.values(), *(stage.buffer for stage in stages)]:
        sizes |= {(buffer, axis): size for axis, size in enumerate(shape_of(buffer))}
    sizes |= {(s, loop): size for s in stages for loop, size in _loops(s).items()}
    size = sizes[next(iter(group))]
    others = [each for member, each in sizes.items() if member not in group]
    others += [part for s in stages for part in (*s.indices, *s.conditions, *s.expressions)]
    others += [check.condition for check in flow.checks]
    others += [each for each in flow.inputs.values() if not is_buffer(each)]
    return isinstance(size, ir.Var) and size not in scalars_in(others)


class _PartialSums:
    """The buffers of which each piece holds only one term, found stage by stage."""

    def __init__(self, flow: Dataflow, group: Group) -> None:
        self._group, self._obstacles = group, flow.obstacles
        self.buffers: set[Buffer] = set()
        self.are_rescaled = False  # one is multiplied or divided by data
        self._data = {each for each in flow.inputs.values() if is_float(each)}
        # A cast to any other type would round the terms where the author rounds their sum.
        self._roundings = {
            "float32",
            "float64",
            *(dtype_of(flow.declared[i]) for i in flow.outputs),
        }

    def admit(self, stage: Stage) -> bool:
        """Whether a piece can compute its share of the stage."""
        if stage in self._obstacles:
            return not self._reads_one(stage.element, *stage.loads)
        term = Term.of(stage)
        cut = [loop for loop in term.loops if (stage, loop) in self._group]
        is_summed = bool(cut) and cut[0] not in scalars_in(
            [i for i in term.indices if not loads_in(i)]
        )
        if self._reads_one(*term.parts):
            is_linear = not self._reads_one(*term.indices, *term.conditions)
            if cut or not (is_linear and self._is_linear(term.value)):
                return False
        elif not is_summed:
            return True
        self.buffers.add(stage.buffer)
        is_plain_sum = (
            stage.combiner is Combiner.SUM
            and stage.reduction
            and is_constant(stage.reduction.initial, 0)
        )
        return is_float(stage.buffer) and (stage.reduction is None or bool(is_plain_sum))

    def _reads_one(self, *roots: Expr) -> bool:
        return any(load.source in self.buffers for load in loads_in(roots))

    def _is_linear(self, node: Expr) -> bool:
        """Whether its values on the pieces add up to its value on the whole."""
        if not self._reads_one(node):
            return is_constant(node, 0)
        if isinstance(node, ir.TensorLoad):
            return not self._reads_one(*node.indices)
        if isinstance(node, tirx.Cast):
            is_kept = is_float(node) and dtype_of(node) in self._roundings
            return is_kept and self._is_linear(node.value)
        if isinstance(node, tirx.Add | tirx.Sub):
            return self._is_linear(node.a) and self._is_linear(node.b)
        if isinstance(node, tirx.Mul | tirx.Div):
            is_swapped = isinstance(node, tirx.Mul) and self._reads_one(node.b)
            partial, factor = (node.b, node.a) if is_swapped else (node.a, node.b)
            self.are_rescaled |= bool(loads_in(factor) or self._data & scalars_in(factor).keys())
            return not self._reads_one(factor) and self._is_linear(partial)
        if is_choice(node):
            condition, *branches = children(node)
            return not self._reads_one(condition) and all(map(self._is_linear, branches))
        return False
