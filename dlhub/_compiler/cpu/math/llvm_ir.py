"""Small functions in LLVM's IR, written as Python expressions over any number of lanes.

TIR would do, but TVM simplifies floats as if they were reals, and takes an integer overflow for
impossible.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

Operand: TypeAlias = "Value | float"

_FLOATS = {"float": "f32", "double": "f64"}
_PURE = "nounwind willreturn memory(none)"


class Function:
    """The text of one function, so far. Every value in it has `lanes` lanes."""

    def __init__(self, lanes: int, *, has_fma: bool) -> None:
        self.lanes, self.has_fma = lanes, has_fma
        self.declarations: set[str] = set()
        self._lines, self._block = ["entry:"], "entry"

    def type_of(self, element: str) -> str:
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    def definition(self, name: str, parameters: list["Value"], result: "Value") -> str:
        # Since it is declared pure, LLVM merges equal calls before it inlines each of them.
        head = f"define {result.type} @{name}({', '.join(map(str, parameters))}) {_PURE} {{"
        return "\n".join([head, *self._lines, f"ret {result}", "}"])

    def emit(self, element: str, instruction: str) -> "Value":
        return Value(self, element, self._named(instruction))

    def intrinsic(self, name: str, *arguments: "Value") -> "Value":
        element = arguments[0].element
        overload = ("" if self.lanes == 1 else f"v{self.lanes}") + _FLOATS[element]
        call = self._call(f"llvm.{name}.{overload}", [(a.type, a.name) for a in arguments])
        return Value(self, element, call)

    def lane_by_lane(self, symbol: str, *arguments: "Value") -> "Value":
        """A function of the C library."""
        element, vector = arguments[0].element, arguments[0].type
        if self.lanes == 1:
            return Value(self, element, self._call(symbol, [(element, a.name) for a in arguments]))
        before, loop = self._block, self._start(f"lanes{len(self._lines)}")
        lane = self._named(f"phi i32 [0, %{before}], [%{loop}.next, %{loop}]")
        filled = self._named(f"phi {vector} [zeroinitializer, %{before}], [%{loop}.all, %{loop}]")
        parts = [(element, self._named(f"extractelement {a}, i32 {lane}")) for a in arguments]
        part = self._call(symbol, parts)
        self._lines += [
            f"%{loop}.all = insertelement {vector} {filled}, {element} {part}, i32 {lane}",
            f"%{loop}.next = add i32 {lane}, 1",
            f"%{loop}.more = icmp ult i32 %{loop}.next, {self.lanes}",
        ]
        branch = f"br i1 %{loop}.more, label %{loop}, label %{loop}.end"
        if before.startswith("rare"):  # unrolled, it would be most of what LLVM has to compile
            self.declarations.add('!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}')
            branch += ", !llvm.loop !0"
        self._start(f"{loop}.end", branch)
        return Value(self, element, f"%{loop}.all")

    def rarely(self, condition: "Value", slow: Callable[[], "Value"], usual: "Value") -> "Value":
        """`condition.select(slow(), usual)`, with `slow` run only if some lane wants it."""
        lanes = self._named(f"bitcast {condition} to i{self.lanes}")
        wanted = self._named(f"icmp ne i{self.lanes} {lanes}, 0")
        before, rare = self._block, f"rare{len(self._lines)}"
        odds = '!prof !{!"branch_weights", i32 1, i32 10000}'
        self._start(rare, f"br i1 {wanted}, label %{rare}, label %{rare}.end, {odds}")
        mixed, last = condition.select(slow(), usual), self._block
        self._start(f"{rare}.end")
        choices = f"[{usual.name}, %{before}], [{mixed.name}, %{last}]"
        return self.emit(usual.element, f"phi {usual.type} {choices}")

    def _call(self, symbol: str, arguments: list[tuple[str, str]]) -> str:
        types = [kind for kind, _ in arguments]
        self.declarations.add(f"declare {types[0]} @{symbol}({', '.join(types)}) {_PURE}")
        return self._named(f"call {types[0]} @{symbol}({', '.join(map(' '.join, arguments))})")

    def _named(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _start(self, block: str, branch: str = "") -> str:
        self._lines += [branch or f"br label %{block}", f"{block}:"]
        self._block = block
        return block


def _operator(for_floats: str, for_integers: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        code = for_floats if left.element in _FLOATS else for_integers
        element = "i1" if "cmp" in code else left.element
        return left.function.emit(element, f"{code} {left}, {left.like(right).name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """One number for each lane. Integers wrap around, and a comparison with a NaN is false."""

    function: Function
    element: str
    name: str

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr")
    __lt__ = _operator("fcmp olt", "icmp slt")
    __gt__ = _operator("fcmp ogt", "icmp sgt")
    equals = _operator("fcmp oeq", "icmp eq")

    def __neg__(self) -> "Value":
        return self.function.emit(self.element, f"fneg {self}")

    def __abs__(self) -> "Value":
        return self.function.intrinsic("fabs", self)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return self.function.type_of(self.element)

    @property
    def bits(self) -> "Value":
        return self.converted("bitcast", "i32" if self.element == "float" else "i64")

    @property
    def as_float(self) -> "Value":
        """The float that has these bits."""
        return self.converted("bitcast", "float" if self.element == "i32" else "double")

    def converted(self, instruction: str, element: str) -> "Value":
        target = self.function.type_of(element)
        return self.function.emit(element, f"{instruction} {self} to {target}")

    def like(self, other: Operand) -> "Value":
        """`other`, as a constant of this type if it is a number."""
        if isinstance(other, Value):
            return other
        if self.element == "float":
            other = struct.unpack("f", struct.pack("f", other))[0]
        text = f"0x{struct.pack('>d', other).hex()}" if self.element in _FLOATS else str(other)
        if (lanes := self.function.lanes) > 1:
            text = f"<{', '.join([f'{self.element} {text}'] * lanes)}>"
        return Value(self.function, self.element, text)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """`self * factor + addend`, rounded once if the CPU can."""
        return self.function.intrinsic("fmuladd", self, self.like(factor), self.like(addend))

    def unfused(self) -> "Value":
        """The same number, which LLVM can't fuse with what is done to it next."""
        return self.function.intrinsic("arithmetic.fence", self)

    def hidden(self) -> "Value":
        """The same integer, which LLVM knows nothing of and can't make a vector of."""
        call = f'call {self.type} asm "", "=r,0"({self}) {_PURE}'
        return self.function.emit(self.element, call)

    def select(self, if_true: "Value", if_false: "Value") -> "Value":
        return self.function.emit(if_true.element, f"select {self}, {if_true}, {if_false}")

    def unless(self, condition: "Value", other: Operand) -> "Value":
        return condition.select(self.like(other), self)

    def with_sign_of(self, other: "Value") -> "Value":
        return self.function.intrinsic("copysign", self, other)

    def clamped(self, low: float | None, high: float | None) -> "Value":
        """A NaN stays one."""
        value = self if low is None else self.unless(self < low, low)
        return value if high is None else value.unless(value > high, high)
