"""Prints a program between passes, for whoever works on the compiler.

DLHUB_PRINT_PASSES holds the passes' names with commas between them, or `all`. A name may have
wildcards, as in `cpu.*`.
"""

import os
import sys
from fnmatch import fnmatchcase

from dlhub._compiler.tir.aliases import IrNode


def chosen_passes() -> list[str]:
    """The patterns that DLHUB_PRINT_PASSES holds now."""
    names = os.environ.get("DLHUB_PRINT_PASSES", "").replace(",", " ").split()
    return ["*" if name == "all" else name for name in names]


def after(name: str, program: IrNode) -> IrNode:
    """Return `program`, the result of the pass `name`. If that pass is chosen, print it too."""
    if any(fnmatchcase(name, pattern) for pattern in chosen_passes()):
        print(f"# dlhub: after {name}\n{program.script()}\n", file=sys.stderr, flush=True)
    return program
