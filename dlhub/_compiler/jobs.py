"""What is to be compiled: the user's options, and a program together with its target."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm

from dlhub._compiler.targets import CompileTarget, parse_target
from dlhub._compiler.tir.aliases import TvmTarget
from dlhub._libraries.manifest import Record
from dlhub._signatures.signature import Strides


@dataclass(frozen=True)
class CompileOptions:
    """The arguments of `dlhub.kernel` and `dlhub.model` that change the code, checked."""

    target: CompileTarget | None = None  # None leaves it to the arguments' device
    align: int | None = None
    strided: bool = False
    schedule: bool = True

    @staticmethod
    def parse(target: object = None, **checked: Any) -> "CompileOptions":
        """From the user's arguments, of which only `target` needs TVM to be checked."""
        return CompileOptions(None if target is None else parse_target(target), **checked)

    def spelled(self) -> dict[str, object]:
        """The same options as plain keyword arguments, which is how a pickle holds them."""
        return vars(self) | {"target": self.target and self.target.spelling}


class JobKind(enum.Enum):
    """What a job's module holds, and what it becomes."""

    KERNEL = enum.auto()  # one PrimFunc, which is called with the user's arrays
    CONSTANT = enum.auto()  # one PrimFunc, which runs once on a model's weights as they are folded
    STATIC_MODEL = enum.auto()  # a Relax graph, which becomes one function that calls its kernels
    VM_MODEL = enum.auto()  # any other graph, which becomes an executable for the Relax VM


@dataclass(frozen=True)
class Job:
    """All that the passes are told. Every field is part of the build's key, a new one too."""

    kind: JobKind
    name: str  # what messages call the program
    module: tvm.IRModule = field(repr=False)
    options: CompileOptions
    target: TvmTarget  # with the CPU's features or the GPU's architecture filled in
    symbol: str  # what the compiled function is called
    to_link: bool = False  # whether the code goes into a library, and not into this process
    strides: Mapping[int, Strides] = field(default_factory=dict)  # of a kernel's parameters
    entry: str = ""  # the function of a model's module that is called
    bounds: Sequence[Record] = ()  # the ranges of sizes that a model was exported for

    @property
    def is_model(self) -> bool:
        return self.kind in (JobKind.STATIC_MODEL, JobKind.VM_MODEL)

    @property
    def on_gpu(self) -> bool:
        return bool(self.target.kind.name == "cuda")

    @property
    def prefix(self) -> str:
        """What starts the symbols of a model's kernels, so that a library can hold many models."""
        return f"_model{len(self.symbol)}_{self.symbol}_" if self.to_link else "_model_"
