"""From a torch.export program to Relax.

An operator is mapped onto the operator set by a rule in `operators/`, or decomposed by torch into
operators that have one, or refused by name. `tests/operators` compares every rule with torch.
"""

from typing import Any

from dlhub._base.errors import ArgumentError
from dlhub._compiler.models.builder import building
from dlhub._compiler.models.progress import Progress
from dlhub._kernels.models.structure import Node
from dlhub.adapters._torch._export._decompositions import decomposed
from dlhub.adapters._torch._export._description import shortcut_for
from dlhub.adapters._torch._export._interface import describe_inputs, describe_outputs
from dlhub.adapters._torch._export._translation import check_operators, translate
from dlhub.adapters._torch._export.operators._groups import translate_other_libraries


def import_program(source: Any) -> tuple[Any, tuple[dict[str, Node], Node]]:
    """The module, whose entry is flat, and the structures of its inputs and its results."""
    translate_other_libraries()
    with Progress("importing a torch program") as progress:
        if (shortcut := shortcut_for(source)) and (module := shortcut.find()) is not None:
            return module, (describe_inputs(source), describe_outputs(source))
        progress.stage = "decomposing operators"
        program, graph = decomposed(source)
        check_operators(graph)
        structure = describe_inputs(source), describe_outputs(program)
        progress.stage = "translating to Relax"
        with building():
            module = translate(program, graph, source)
        if shortcut and _returns(source, structure[1]):
            module = shortcut.record(module)
        return module, structure


def _returns(source: Any, outputs: Node) -> bool:
    """Whether it had these results before it was decomposed, as a hit takes for granted."""
    try:
        return describe_outputs(source) == outputs
    except ArgumentError:
        return False
