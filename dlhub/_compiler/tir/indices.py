"""Index expressions: substituting in them, widening them, and how they move with a loop."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, sym, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode
from dlhub._compiler.tir.nodes import dtype_of, find, structural_key

INDEX = "int64"
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
_FOLDING = {
    tirx.Add: operator.add,
    tirx.Mul: operator.mul,
    tirx.EQ: lambda a, b: a.equal(b),
    tirx.And: tirx.all,
}
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *DIVISIONS)


def index(value: int) -> Expr:
    return tirx.IntImm(INDEX, value)


def constant(node: Expr | None) -> int | None:
    return int(node.value) if isinstance(node, tirx.IntImm) else None


def same(a: IrNode, b: IrNode) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def simplified(node: Expr) -> Expr:
    return sym.Analyzer().simplify(node)


def folded(root: IrNode) -> IrNode:
    """`root` without what a loop of one turn leaves behind: `i + 0`, and `if 0 == 0`."""

    def combined(node: Expr) -> Expr:
        is_exact = dtype_of(node.a) in ("bool", "int32", INDEX)
        has_constant = constant(node.a) is not None or constant(node.b) is not None
        return _FOLDING[type(node)](node.a, node.b) if is_exact and has_constant else node

    def taken(branch: IrNode) -> IrNode:
        return branch.then_case if constant(branch.condition) == 1 else branch

    return tvm_ffi.structural_map(root, [(tuple(_FOLDING), combined), (tirx.IfThenElse, taken)])


def are_equal(a: Expr, b: Expr) -> bool:
    """Whether two sizes are provably equal."""
    return same(a, b) or constant(simplified(a - b)) == 0


def uses(root: IrNode, *variables: Expr) -> bool:
    return not set(variables).isdisjoint(find(root, ir.Var))


def loads_in(root: IrNode, buffer: Buffer | None = None) -> list[Expr]:
    loads = find(root, ir.TensorLoad)
    return loads if buffer is None else [load for load in loads if load.source.same_as(buffer)]


def distinct(nodes: Iterable[IrNode]) -> list[IrNode]:
    """`nodes` without those that are written the same as an earlier one."""
    return [key.key for key in dict.fromkeys(map(structural_key, nodes))]


def substituted(root: IrNode, values: Mapping[Expr, Expr]) -> IrNode:
    if not values:
        return root
    return tvm_ffi.structural_map(root, (ir.Var, lambda var: values.get(var, var)))


def replaced(root: IrNode, changes: Iterable[tuple[Expr, Expr]]) -> IrNode:
    """`root` with the second of each pair wherever the first is written."""
    table = {structural_key(old): new for old, new in changes}

    def changed(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
        new = table.get(structural_key(node))
        return mutator.default_mutate(node) if new is None else new

    kinds = tuple({type(old.key) for old in table})
    return tvm_ffi.structural_mutate(root, (kinds, changed)) if table else root


def with_loads(root: IrNode, buffer: Buffer, value_of: Callable[[Expr], Expr]) -> IrNode:
    """`root` with `value_of(load)` in place of each load from `buffer`."""

    def replaced(load: Expr) -> Expr:
        return value_of(load) if load.source.same_as(buffer) else load

    return tvm_ffi.structural_map(root, (ir.TensorLoad, replaced))


def with_accesses(
    root: IrNode, place: Callable[[Buffer, list[Expr]], tuple[Buffer, list[Expr]]]
) -> IrNode:
    """`root` with each load and store moved to `place(buffer, indices)`."""

    def load(node: Expr) -> Expr:
        return tirx.BufferLoad(*place(node.source, list(node.indices)))

    def store(node: IrNode) -> IrNode:
        buffer, indices = place(node.buffer, list(node.indices))
        return tirx.BufferStore(buffer, node.value, indices)

    return tvm_ffi.structural_map(root, [(ir.TensorLoad, load), (tirx.BufferStore, store)])


def wide(node: Expr) -> Expr:
    """An integer expression with its arithmetic done in 64 bits."""
    if isinstance(node, tirx.IntImm):
        return index(node.value)
    if dtype_of(node) in ("int32", INDEX):
        if isinstance(node, _ARITHMETIC):
            return type(node)(wide(node.a), wide(node.b))
        is_cast = isinstance(node, tirx.Cast) and dtype_of(node.value) in ("int32", INDEX)
        if is_cast and not (dtype_of(node) == "int32" and loads_in(node)):  # data may be cut short
            return wide(node.value)
    return node.astype(INDEX)


def product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, factors, index(1))


def offset_of(buffer: Buffer, indices: Iterable[Expr]) -> Expr:
    """How many elements from the start of `buffer` an element lies."""
    offset = index(0)
    if strides := buffer.ty.strides:
        return sum((i * wide(stride) for i, stride in zip(indices, strides, strict=True)), offset)
    for position, size in zip(indices, buffer.ty.shape, strict=True):
        is_remainder = isinstance(position, tirx.FloorMod) and same(position.b, wide(size))
        if is_remainder and same(offset, tirx.FloorDiv(position.a, position.b)):
            offset = position.a  # TVM sees this only where it knows the size to be positive
        else:
            offset = offset * wide(size) + position
    return offset


def by_offsets(root: IrNode, analyzer: sym.Analyzer) -> IrNode:
    """A reshape takes an offset apart, and this puts it together again, as the last index."""

    def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        if not buffer.ty.strides and (before := len(find(indices, *DIVISIONS))):
            offset = analyzer.simplify(offset_of(buffer, map(wide, indices)))
            if len(find(offset, *DIVISIONS)) < before:
                return buffer, [*[index(0)] * (len(indices) - 1), offset]
        return buffer, indices

    return with_accesses(root, place)


def slope(expression: Expr, variable: Expr) -> Expr | None:
    """What `expression` gains when `variable` gains one; None if that varies."""
    if not uses(expression, variable):
        return index(0)
    coefficients = sym.detect_linear_equation(expression, [variable])
    return simplified(coefficients[0]) if coefficients else None


def step_of(load: Expr, variable: Expr) -> int | None:
    """How many elements `load` moves as `variable` gains one, away from any clamp, if fixed."""

    def unclamped(clamp: Expr) -> Expr:
        moving = [side for side in (clamp.a, clamp.b) if uses(side, variable)]
        return moving[0] if len(moving) == 1 else clamp

    offset = offset_of(load.source, load.indices)
    return constant(
        slope(tvm_ffi.structural_map(offset, ((tirx.Min, tirx.Max), unclamped)), variable)
    )


@dataclass(frozen=True)
class Sum:
    """An integer expression as a constant plus whole multiples of terms that aren't sums."""

    terms: Mapping[tvm_ffi.StructuralKey, int]
    constant: int = 0

    @staticmethod
    def of(node: Expr) -> "Sum":
        match node:
            case tirx.IntImm():
                return Sum({}, int(node.value))
            case tirx.Add() | tirx.Sub():
                return Sum.of(node.a).plus(Sum.of(node.b), 1 if isinstance(node, tirx.Add) else -1)
            case tirx.Mul() if constant(node.b) is not None:
                return Sum({}).plus(Sum.of(node.a), int(node.b.value))
            case tirx.Mul() if constant(node.a) is not None:
                return Sum({}).plus(Sum.of(node.b), int(node.a.value))
        return Sum({structural_key(node): 1})

    def plus(self, other: "Sum", times: int = 1) -> "Sum":
        terms = collections.Counter(self.terms)
        terms.update({term: factor * times for term, factor in other.terms.items()})
        return Sum({t: f for t, f in terms.items() if f}, self.constant + other.constant * times)

    def factor(self, variable: Expr) -> int:
        return self.terms.get(structural_key(variable), 0)

    def at(self, variable: Expr, value: Expr) -> "Sum":
        return self.plus(Sum.of(value).plus(Sum.of(variable), -1), self.factor(variable))

    @property
    def expression(self) -> Expr:
        return sum((term.key * factor for term, factor in self.terms.items()), index(self.constant))


def margin(condition: Expr, truth: bool = True) -> Sum | None:
    """What is not negative just where an inequality of indices is `truth`; None for any other."""
    if not isinstance(condition, COMPARISONS[:4]) or dtype_of(condition.a) != INDEX:
        return None
    sign = -1 if isinstance(condition, tirx.LT | tirx.LE) else 1
    is_strict = isinstance(condition, tirx.LT | tirx.GT)
    held = Sum({}, -is_strict).plus(Sum.of(condition.a - condition.b), sign)
    return held if truth else Sum({}, -1).plus(held, -1)


def conjuncts(condition: Expr, truth: bool = True) -> list[tuple[Expr, bool]]:
    """The parts of `condition`, each with the value that it needs for the whole to be `truth`."""
    if isinstance(condition, tirx.Not):
        return conjuncts(condition.a, not truth)
    if isinstance(condition, tirx.And if truth else tirx.Or):
        return conjuncts(condition.a, truth) + conjuncts(condition.b, truth)
    return [(condition, truth)]
