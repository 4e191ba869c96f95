"""Compiles kernels and models into the bytes of one library."""

from collections.abc import Iterator, Mapping

from dlhub._base.errors import ArgumentError
from dlhub._compiler.compilable import Compilable
from dlhub._compiler.linking import link
from dlhub._compiler.targets import parse_targets
from dlhub._kernels.core import KernelCore
from dlhub._kernels.derivations import NotDerivableError
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.models.model import Model, model_parts
from dlhub._kernels.program import Gradients
from dlhub._libraries.manifest import Record, gradient_record
from dlhub._libraries.weights import Bytes


def compile_library(
    members: Mapping[str, Kernel | Model], target: object, *, gradients: bool = False
) -> Iterator[Bytes]:
    """The pieces of the file. Every member is checked before the first is compiled."""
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
        chosen = core.program.targets(name, targets)
        planned.append((name, entry, core.program, chosen))
        if gradients and not isinstance(member, Model):
            entry["gradients"] = []
            for count, (request, derived) in enumerate(_gradients(name, core)):
                key = f"_vjp{count}_{name}" if derived.program else None
                entry["gradients"].append(gradient_record(request, derived.wiring, key))
                if key and isinstance(derived.program, Compilable):
                    own: Record = {"signature": str(derived.signature), "returned": ()}
                    planned.append((key, own, derived.program, chosen))
    return link(
        {name: program.export(name, chosen, entry) for name, entry, program, chosen in planned}
    )


def _gradients(name: str, core: KernelCore) -> Gradients:
    remedy = "Save it without gradients=True, and give the loaded kernel a rule with defvjp"
    if core.rule is not None:
        raise ArgumentError(f"save: {name} has a defvjp rule, which no library holds. {remedy}")
    try:
        return core.gradients()
    except NotDerivableError as error:
        raise ArgumentError(f"save: {name} has no gradient rule{error.clause}. {remedy}") from None
