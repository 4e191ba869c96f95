"""From a Relax module to a `Model`."""

import tvm
from tvm import relax

from dlhub._compiler.models.entry import flatten_entry
from dlhub._compiler.models.relax_program import RelaxProgram
from dlhub._compiler.targets import CompileTarget, compiling
from dlhub.kernels._kernel import Kernel
from dlhub.kernels._models._model import Model
from dlhub.kernels._models._structure import Node


def read_model(
    source: tvm.IRModule | relax.Function,
    target: CompileTarget | None,
    structure: tuple[dict[str, Node], Node] | None,
    *,
    schedule: bool,
) -> Model:
    """`structure` is the nesting of the inputs and the results, if an importer flattened them."""
    with compiling("model", tvm.target.Target("llvm")):
        entry = flatten_entry(source)
    inputs, outputs = structure or (entry.inputs, entry.outputs)
    program = RelaxProgram(entry, target, schedule=schedule)
    return Model(Kernel(program, entry.signature), inputs, outputs)
