"""What a consumer needs of an array's memory. The numbers are those of native/tensor.h."""

import enum
from typing import NamedTuple


class Flag(enum.IntEnum):
    """What a View says of its memory besides its layout."""

    READ_ONLY = 1
    PADDED = 2  # a type of under 8 bits, stored one to a byte
    MANAGED = 4  # CUDA memory that the host can address too
    BORROWED = 8  # valid only until the callback that received it returns
    LOOSE_BOOLS = 32  # its producer may store any byte but 0 for true


class Layout(enum.IntEnum):
    """The orders in memory that a consumer takes."""

    ANY = 0
    FORWARD = 1  # no negative stride
    DENSE = 2  # packed, with the axes in any order
    PITCHED = 3  # a packed last axis
    ROW_MAJOR = 4


class Misfit(enum.IntEnum):
    """The ways in which a View can fall short of some `Needs`, as bits."""

    ORDER = 1
    ALIGNMENT = 2
    WRITABILITY = 4
    PACKING = 8
    TRUTH = 16


class Needs(NamedTuple):
    """What a consumer asks of an array's memory before it can share it."""

    layout: Layout = Layout.ANY
    align: int = 0  # bytes; 0 is the element's own
    writable: bool = False
    padded: bool = False
    loose_bools: bool = False  # it takes any byte but 0 for true, as NumPy does
