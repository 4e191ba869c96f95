"""TVM's variables and sizes, said in the signature language."""

import keyword
import re

from tvm import ir, tirx

from dlhub._base.limits import MAX_SIZE_TERMS
from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._signatures.signature import ANY_SIZE
from dlhub._signatures.sizes import Arithmetic, Size

_OPERATORS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.FloorDiv: "//",
    tirx.FloorMod: "%",
    tirx.Div: "/",
    tirx.Mod: "%",
    tirx.Min: "min",
    tirx.Max: "max",
}


class Names:
    """One identifier for each variable. TVM's own names repeat, and may hold any character."""

    def __init__(self) -> None:
        self._names: dict[IrNode, str] = {}

    def __call__(self, variable: ir.Var, hint: str | None = None) -> str:
        if variable not in self._names:
            stem = re.sub(r"\W+", "_", hint or variable.name, flags=re.ASCII)
            if not stem.strip("_") or stem[0].isdigit():
                stem = f"x{stem}"
            name, count = f"{stem}_" if keyword.iskeyword(stem) else stem, 0
            while name in self._names.values():
                count += 1
                name = f"{stem}_{count}"
            self._names[variable] = name
        return self._names[variable]

    def size(self, expression: Expr) -> Size:
        """The size, or `_` where the language can't say it."""
        size = self._size(expression)
        is_short = len(re.findall(r"\w+|\(", str(size))) <= MAX_SIZE_TERMS
        return size if size is not None and is_short else ANY_SIZE

    def _size(self, node: IrNode) -> Size | None:
        if isinstance(node, tirx.IntImm):
            value = int(node.value)
            return value if value >= 0 else Arithmetic("-", 0, -value)
        if isinstance(node, tirx.Cast):
            return self._size(node.value)
        if isinstance(node, ir.Var):
            return self(node) if "int" in str(node.ty.dtype) else None
        if type(node) not in _OPERATORS:
            return None
        operator, left, right = _OPERATORS[type(node)], self._size(node.a), self._size(node.b)
        if left is None or right is None:
            return None
        if operator in ("/", "%"):
            truncates = isinstance(node, tirx.Div | tirx.Mod)
            quotient = _truncated(left, right) if truncates else Arithmetic("//", left, right)
            whole = Arithmetic("*", quotient, right)
            return quotient if operator == "/" else Arithmetic("-", left, whole)
        if operator == "+" and isinstance(node.b, tirx.IntImm) and node.b.value < 0:
            return Arithmetic("-", left, -int(node.b.value))
        return Arithmetic(operator, left, right)


def _truncated(numerator: Size, divisor: Size) -> Size:
    """The quotient, rounded towards zero."""
    above, below = (Arithmetic("max", n, 0) for n in (numerator, Arithmetic("-", 0, numerator)))
    return Arithmetic("-", Arithmetic("//", above, divisor), Arithmetic("//", below, divisor))
