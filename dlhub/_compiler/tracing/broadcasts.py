"""Gives each reduction a copy of the broadcast that it reads, so that none is stored to be shared.

Before:  e[i, j] = exp(a[i] * b[j]);  s[i] = sum(e[i, j]);  t[i] = sum(e[i, j] * b[j])
After:   s[i] = sum(exp(a[i] * b[j]));  t[i] = sum(exp(a[i] * b[j]) * b[j])

Fusion weighs a second `exp` against a store and a load. It doesn't count the memory, and a
broadcast may take far more of that than all the arguments do.
"""

from collections import defaultdict
from collections.abc import Sequence

from tvm import ir, te

from dlhub._compiler.arithmetic.building import reading_others, steps_of
from dlhub._compiler.ops.shapes import Tensor, static
from dlhub._compiler.tir.aliases import IrNode
from dlhub._compiler.tir.expressions import uses
from dlhub._compiler.tir.nodes import find, is_element

_MAX_COPIES = 4


def unshared(results: Sequence[Tensor]) -> list[Tensor]:
    """The same values."""
    steps = steps_of(results)
    readers = _few_reductions_of(steps, results, _broadcasts(steps))
    if all(len(own) == 1 for own in readers.values()):
        return list(results)
    rebuilt: dict[IrNode, IrNode] = {}

    def new(x: Tensor) -> Tensor:
        return rebuilt[x.op].output(x.value_index)

    for step in (each for each in steps if each not in readers):
        for own in [*(each for each in steps if step in readers.get(each, ())), step]:
            rebuilt[own] = reading_others(own, new)
    return list(map(new, results))


def _broadcasts(steps: Sequence[IrNode]) -> set[IrNode]:
    """The maps that are larger than all the arrays and reductions that they follow from."""
    found: set[IrNode] = set()
    for step in filter(_is_map, steps):
        reads = _reads(step)
        if reads and all(x.args[0].op in found or not _spans(x, step) for x in reads):
            found.add(step)
    return found


def _few_reductions_of(
    steps: Sequence[IrNode], results: Sequence[Tensor], broadcasts: set[IrNode]
) -> dict[IrNode, set[IrNode]]:
    """For each broadcast that only a few reductions read, and each element once, those."""
    ends: dict[IrNode, set[IrNode]] = defaultdict(set)
    shared, found = {x.op for x in results}, set[IrNode]()
    for step in reversed(steps):
        if step in broadcasts and step not in shared and len(ends[step]) <= _MAX_COPIES:
            found.add(step)
        is_reduction = isinstance(step, te.ComputeOp) and not _is_map(step)
        if step not in found and not is_reduction:
            shared.update(x.op for x in step.input_tensors)
            continue
        for read in _reads(step):
            ends[read.args[0].op] |= {step} if is_reduction else ends[step]
            shared.update(() if _spans(read, step) else [read.args[0].op])
    return {step: ends[step] for step in found}


def _is_map(step: IrNode) -> bool:
    return isinstance(step, te.ComputeOp) and not isinstance(step.body[0], te.Reduce)


def _reads(step: IrNode) -> list[IrNode]:
    return list(filter(is_element, find(step.body, ir.Call)))


def _spans(read: IrNode, step: IrNode) -> bool:
    """Whether it moves with every loop of the step."""
    axes = [axis for axis in (*step.axis, *step.reduce_axis) if static(axis.dom.extent) != 1]
    return all(uses(list(read.args)[1:], axis.var) for axis in axes)
