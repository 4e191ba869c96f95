"""`Tile`: a block's totals, as the rule for contractions sees each way of multiplying."""

from typing import NamedTuple

from dlhub._compiler.cuda.rules.products.slices import Copy
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt

PADDING = 4  # totals after each line in shared memory, which spread the lines over its banks


class Tile(NamedTuple):
    """The statements with which a block's threads total a tile, one slice of terms at a time.

    The totals leave through shared memory, a band of rows at a time, so that whichever thread holds
    one, neighbouring threads store neighbouring results.
    """

    setup: list[Stmt]
    copies: list[Copy]
    multiply: Stmt  # takes in the slice that is in shared memory
    lines: int  # the rows in a band
    spill: Stmt  # writes a band to `results`
    results: Buffer  # each of its lines has the tile's columns, and then `PADDING`
    row: Expr  # of the tile, for a line of a band


class Places(NamedTuple):
    """The variables in terms of which a `Tile` is written."""

    thread: Expr
    band: Expr
    line: Expr
