"""Compiles kernels and models into the bytes of one library."""

from collections.abc import Mapping

from dlhub._base.errors import ArgumentError
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.linking import link
from dlhub._compiler.targets import parse_targets
from dlhub.kernels._kernel import Kernel, core_of
from dlhub.kernels._libraries._manifest import Record
from dlhub.kernels._models._model import Model, model_parts


def compile_library(members: Mapping[str, Kernel | Model], target: object) -> bytes:
    """Every member is checked before the first is compiled."""
    targets, planned = parse_targets(target), []
    for name, member in members.items():
        kernel, structure = model_parts(member) if isinstance(member, Model) else (member, None)
        core = core_of(kernel)
        if not isinstance(core.program, Compilable):
            raise ArgumentError(
                f"save: {name} must come from a PrimFunc or from dlhub.model, got code that is "
                "compiled already. Save it from its source, or copy the library that holds it"
            )
        entry: Record = {"signature": str(core.signature), "returned": core.contract.returned}
        if structure is not None:
            entry["structure"] = structure
        planned.append((name, entry, core.program, core.program.targets(name, targets)))
    return link(
        {name: program.export(name, chosen, entry) for name, entry, program, chosen in planned}
    )
