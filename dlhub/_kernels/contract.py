"""What a kernel does to each argument and needs of it. Both call paths read this one record."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from dlhub._arrays.needs import Layout, Needs
from dlhub._kernels.derivations import Mode, Request
from dlhub._kernels.program import Build
from dlhub._signatures.signature import (
    ANY_SIZE,
    Access,
    Kind,
    Parameter,
    Signature,
    Strides,
    inputs_of,
    variables_of,
)

_LAYOUTS = {
    Strides.PACKED: Layout.ROW_MAJOR,
    Strides.PITCHED: Layout.PITCHED,
    Strides.STRIDED: Layout.ANY,
}


class Use(enum.IntEnum):
    """What a kernel does to an array. The native launcher uses the same numbers."""

    READ = 0
    WRITTEN = 1
    UPDATED = 2
    UNKNOWN = 3  # it may be written


_USES = {Access.IN: Use.READ, Access.OUT: Use.WRITTEN, Access.INOUT: Use.UPDATED}


@dataclass(frozen=True)
class Contract:
    """A kernel's signature and options, as answers about the argument at each position."""

    signature: Signature | None
    returned: tuple[int, ...]  # the `inout` parameters that a call returns too
    written: frozenset[int] | None  # with no signature, the positions that `outputs=` named
    align: int | None
    strided: bool

    def parameter(self, position: int) -> Parameter:
        if self.signature is None:
            return Parameter(f"argument {position}", Kind.ANY)
        return self.signature._parameters[position]

    def use(self, position: int) -> Use:
        if self.signature is not None:
            return _USES[self.parameter(position).access]
        if self.written is None:
            return Use.UNKNOWN
        return Use.UPDATED if position in self.written else Use.READ

    def is_returned(self, position: int) -> bool:
        return self.use(position) is Use.WRITTEN or position in self.returned

    def is_replaceable(self, position: int) -> bool:
        """Whether a call may return its new value where it can't write the array that is given.

        That goes for an update that is returned, and for an output that has to be given.
        """
        if self.use(position) is not Use.WRITTEN or self.signature is None:
            return position in self.returned
        fixed = {name for each in inputs_of(self.signature) for name in variables_of(each)}
        fixed |= {each.name for each in inputs_of(self.signature) if each.kind is Kind.SCALAR}
        return not set(variables_of(self.parameter(position))) <= fixed - {ANY_SIZE}

    def whole_gradient(self, *, scalars: bool = False) -> Request:
        """The gradient of every float array that is read, from those of all that are returned."""
        parameters = enumerate(self.signature or ())
        floats = [i for i, p in parameters if p.is_float and (scalars or p.kind is Kind.ARRAY)]
        inputs = (position for position in floats if self.use(position) is not Use.WRITTEN)
        return Request(Mode.REVERSE, tuple(inputs), tuple(filter(self.is_returned, floats)))

    def needs(self, position: int, build: Build) -> Needs:
        layout = _LAYOUTS[self.parameter(position).strides]
        if self.strided and not build.generated:  # else it has shaped the signature already
            layout = Layout.ANY
        align = build.align if self.align is None else self.align
        use = self.use(position)
        return Needs(layout, align, writable=use is not Use.READ, loose_bools=use is Use.WRITTEN)

    def is_zeroed(
        self, position: int, build: Build, shapes: Iterable[tuple[int, ...]] = ()
    ) -> bool:
        """Whether it is an output that may be left partly unwritten, so must start as zeros.

        `shapes` are the call's arrays': a stranger's reduction may write nothing if one is empty.
        """
        if self.use(position) is not Use.WRITTEN:
            return False
        return (build.generated and position not in build.filled) or any(0 in s for s in shapes)
