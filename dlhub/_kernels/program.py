"""Where a kernel's code comes from, and what that code needs of its arguments."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from dlhub._base.aliases import PackedFunction
from dlhub._base.devices import Device
from dlhub._base.errors import ArgumentError
from dlhub._kernels.derivations import NotDerivableError, Request, Split, Wiring
from dlhub._signatures.signature import Parameter, Signature

ELEMENT_ALIGNMENT = 0
TVM_ALIGNMENT = 64
UNKNOWN_CODE = "?"  # starts a fingerprint that means nothing in another process


@dataclass(frozen=True)
class Build:
    """A function that runs on one kind of device. The defaults describe a stranger's."""

    function: PackedFunction
    align: int = TVM_ALIGNMENT
    # Generated from TIR: it neither keeps its arguments nor allocates through the environment.
    generated: bool = False
    # It may use TVM's memory pools, which ignore CUDA streams.
    pooled: bool = True
    # It is launched by TVM's runtime, or seen to use those pools, so no CUDA graph may hold it.
    on_runtime: bool = False
    # On CUDA it takes one block of scratch memory from its caller, and can say how large.
    takes_scratch: bool = False
    # It refuses some sizes by itself, so it is called even when it has nothing to write.
    checks_sizes: bool = False
    # The width of its index arithmetic. An array too large for it is refused.
    index_bits: int = 64
    # The (parameter position, axis) pairs over which a reduction writes nothing if they are empty.
    nonempty: tuple[tuple[int, int], ...] = ()
    # The positions of the `out` parameters that it provably writes in full.
    filled: frozenset[int] = frozenset()


class Program(ABC):
    """The code behind a kernel. It pickles if dlhub compiled or loaded it."""

    name: str
    # The device types that it can run on; None where only the function itself knows.
    devices: frozenset[str] | None
    is_model = False
    # What the function itself returns, where that is declared, as it is for a model on the VM.
    results: tuple[Parameter, ...] = ()
    # The positions of the `out` parameters that it is known to write in full.
    filled: frozenset[int] = frozenset()
    # The gradients that came with it, in a library or a pickle.
    stored: "Gradients" = ()

    @cached_property
    def fingerprint(self) -> str:
        """What identifies the program in a saved torch graph, or in a gradient rule that calls it.

        It follows the source, not the machine code: a kernel keeps it on any device, and once it
        is saved and loaded. Where there is no source to go by, it is equal to no other.
        """
        return UNKNOWN_CODE + uuid.uuid4().hex

    @abstractmethod
    def build(self, device: Device) -> Build:
        """The function for `device`. A kernel asks once for each device, under its lock."""

    def saved(self) -> "Program":
        """The same code in a library, which is how it is pickled."""
        return self

    def script(self, device: Device) -> str:
        """The TVMScript that `build` compiles."""
        raise ArgumentError(
            f"{self.name} was compiled already, so dlhub has no script of it. "
            "Make the kernel from its PrimFunc"
        )

    def splits(self, signature: Signature) -> tuple[Split, ...]:
        """The ways in which a call can be cut into independent pieces. Raises NotDerivableError."""
        raise NotDerivableError("dlhub doesn't have the kernel's source")

    def derive(self, request: Request, signature: Signature) -> "Derivation":
        """The program that `request` asks for. It may answer for more inputs and outputs."""
        for known, derivation in self.stored:
            if request.mode is known.mode and set(request.inputs) <= set(known.inputs):
                return derivation
        raise NotDerivableError("only its first-order gradient was saved" if self.stored else "")


@dataclass(frozen=True)
class Derivation:
    """A program that is derived from another. It has none if its outputs would all be zero."""

    program: Program | None
    signature: Signature | None
    wiring: Wiring


Gradients: TypeAlias = tuple[tuple[Request, Derivation], ...]
"""A kernel's first-order gradients, the cheapest first."""
