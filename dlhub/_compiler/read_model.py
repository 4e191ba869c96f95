"""From a Relax module to a `Model`."""

import tvm
from tvm import relax

from dlhub._base.errors import ArgumentError
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.model_program import FunctionProgram, VmProgram
from dlhub._compiler.models.entry import Entry, flatten_entry
from dlhub._compiler.models.static import is_static
from dlhub._compiler.targets import compiling
from dlhub._kernels.kernel import Kernel
from dlhub._kernels.models.model import Model
from dlhub._kernels.models.structure import Node
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.signature import ANY_SIZE, Signature


def read_model(
    source: tvm.IRModule | relax.Function,
    options: CompileOptions,
    structure: tuple[dict[str, Node], Node] | None,
) -> Model:
    """`structure` is the nesting of the inputs and the results, if an importer flattened them."""
    with compiling("model", tvm.target.Target("llvm")):
        entry = flatten_entry(source)
    inputs, outputs = structure or (entry.inputs, entry.outputs)
    if (whole := _with_outputs(entry)) is not None and is_static(entry.module, entry.symbol):
        kernel = Kernel(FunctionProgram(entry, options), whole)
    else:
        kernel = Kernel(VmProgram(entry, options), entry.signature)
    return Model(kernel, inputs, outputs)


def _with_outputs(entry: Entry) -> Signature | None:
    """The signature with the results as `out` parameters, if the language can say all of them."""
    if any(ANY_SIZE in result.shape for result in entry.results):
        return None
    try:
        return parse_signature(str(Signature((*entry.signature, *entry.results))))
    except ArgumentError:  # it is past a limit
        return None
