"""The symbolic sizes of a program under construction, and what can be proved about them."""

import re

import tvm
from tvm import ir

from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import size


class Sizes:
    """The variables that the inputs' shapes define. `lowest` and `highest` are ranges by name."""

    def __init__(self) -> None:
        self._analyzer = tvm.sym.Analyzer()
        self.variables: list[Scalar] = []
        self.lowest: dict[str, int] = {}
        self.highest: dict[str, int] = {}

    def add(
        self, variable: Scalar | str, lowest: int | None = None, highest: int | None = None
    ) -> Scalar:
        """Declare an int64 variable, or a new one of a name that no other has, and return it."""
        variable = ir.Var(variable, "int64") if isinstance(variable, str) else variable
        self.variables.append(variable)
        if lowest is not None:
            self.lowest[variable.name] = lowest
        if highest is not None:
            self.highest[variable.name] = highest
        bound = tvm.sym.ConstIntBound
        ends = lowest or 0, bound.POS_INF if highest is None else highest
        self._analyzer.update(variable, bound(*ends))
        return variable

    def proves(self, condition: Scalar) -> bool:
        """Whether a condition on sizes is known to hold in every call."""
        return bool(self._analyzer.can_prove(condition))

    def simplified(self, value: Scalar) -> Scalar:
        """A size in its simplest form, given the ranges."""
        return self._analyzer.simplify(size(value))


def condition_text(condition: Scalar) -> str:
    """A condition on sizes, much as Python would say it."""
    return re.sub(r"T\.(?:int64|bool)\((-?\w+)\)|T\.", lambda found: found[1] or "", str(condition))
