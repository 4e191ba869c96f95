"""Random elementwise expressions in every dtype, each with the value that NumPy gives it.

Every operation here is exact or correctly rounded, so a kernel must give the very same bits.
"""

import math
import operator
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import te, tirx

import dlhub

WIDE = ("float32", "float64")
NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*WIDE, *WIDE, *NARROW, *INTEGERS, "bool")
LENGTH = 83  # whole vectors, and a part of one

# Each has NumPy's function, te's, and the node that a PrimFunc's author would write.
BINARY = {
    "+": (np.add, operator.add, tirx.Add),
    "-": (np.subtract, operator.sub, tirx.Sub),
    "*": (np.multiply, operator.mul, tirx.Mul),
    "/": (np.divide, operator.truediv, tirx.Div),
    "//": (np.floor_divide, operator.floordiv, tirx.FloorDiv),
    "%": (np.remainder, operator.mod, tirx.FloorMod),
    "<<": (np.left_shift, operator.lshift, tirx.LShift),
    ">>": (np.right_shift, operator.rshift, tirx.RShift),
    "&": (np.bitwise_and, operator.and_, tirx.BitwiseAnd),
    "^": (np.bitwise_xor, operator.xor, tirx.BitwiseXor),
    "max": (np.maximum, te.max, tirx.Max),
    "min": (np.minimum, te.min, tirx.Min),
    "and": (np.logical_and, te.all, tirx.And),
    "or": (np.logical_or, te.any, tirx.Or),
}
COMPARISONS = {
    "<": (np.less, operator.lt, tirx.LT),
    "<=": (np.less_equal, operator.le, tirx.LE),
    ">": (np.greater, operator.gt, tirx.GT),
    ">=": (np.greater_equal, operator.ge, tirx.GE),
    "==": (np.equal, operator.eq, tirx.EQ),
    "!=": (np.not_equal, operator.ne, tirx.NE),
}
UNARY = {
    "abs": (np.abs, te.abs),
    "floor": (np.floor, te.floor),
    "round": (np.rint, te.round),
    "sqrt": (np.sqrt, te.sqrt),
    "~": (np.invert, operator.invert),
    "not": (np.logical_not, tirx.Not),
}
_NUMBERS = (0.0, -0.0, 1.0, -1.0, 2.0, 0.1, 3.0, 12582912.0, 1e-8, math.inf, -math.inf, math.nan)


@dataclass(frozen=True)
class Node:
    kind: str
    dtype: str
    parts: tuple = ()

    def __str__(self):
        if self.kind in ("input", "number"):
            return f"{self.dtype}({self.parts[0]})"
        name = self.dtype if self.kind == "cast" else self.kind
        return f"{name}({', '.join(map(str, self.parts))})"


class Program:
    """Some expressions over some inputs, as a function of te tensors or as a PrimFunc."""

    def __init__(self, seed):
        self._random = chance = random.Random(seed)
        self.is_generic, self.schedule = chance.random() < 0.6, chance.random() < 0.75
        self.is_static = chance.random() < 0.3
        dtypes = [chance.choice(DTYPES) for _ in range(2)]
        self._inputs = [Node("input", dtype, (i,)) for i, dtype in enumerate(dtypes * 2)]
        self._made = list(self._inputs)
        self.outputs = [self._node(chance.choice([*dtypes * 2, "bool"]), 4) for _ in range(4)]
        self.arrays = [
            samples(node.dtype, LENGTH, [seed, i]) for i, node in enumerate(self._inputs)
        ]

    def __str__(self):
        return "\n".join([f"{self.is_generic=} {self.schedule=}", *map(str, self.outputs)])

    def kernel(self):
        size = LENGTH if self.is_static else "n"
        if self.is_generic:
            signature = ", ".join(f"x{i}: {x.dtype}[{size}]" for i, x in enumerate(self._inputs))
            return dlhub.kernel(self._in_te, signature, schedule=self.schedule)
        size = LENGTH if self.is_static else te.var("n", self._random.choice(["int32", "int64"]))
        inputs = [tirx.decl_buffer([size], node.dtype, "x") for node in self._inputs]
        outputs = [tirx.decl_buffer([size], node.dtype, "y") for node in self.outputs]
        nests = []
        for buffer, node in zip(outputs, self.outputs, strict=True):
            i = te.var("i", buffer.ty.shape[0].ty)
            store = tirx.BufferStore(buffer, self._in_tvm(node, inputs, i), [i])
            nests.append(tirx.For(i, tirx.const(0, i.ty), size, tirx.ForKind.SERIAL, store))
        function = tirx.PrimFunc([*inputs, *outputs], tirx.SeqStmt(nests)).with_attr("s_tir", True)
        return dlhub.kernel(function, schedule=self.schedule)

    def check(self, results):
        for node, result in zip(self.outputs, results, strict=True):
            with np.errstate(all="ignore"):
                expected = np.broadcast_to(self._in_numpy(node).astype(node.dtype), LENGTH)
                assert result.dtype == expected.dtype, node
                got, wanted = (
                    x.astype(float if "float" in node.dtype else x.dtype)
                    for x in (result, expected)
                )
            np.testing.assert_array_equal(got, wanted, err_msg=str(node))
            if "float" in node.dtype:
                zeros = wanted == 0
                assert (np.signbit(got[zeros]) == np.signbit(wanted[zeros])).all(), node

    def _node(self, dtype, depth):
        """It often holds a part twice, as the expressions that algebra would shorten do."""
        chance = self._random
        known = [node for node in self._made[-10:] + self._inputs if node.dtype == dtype]
        known = [node for node in known if len(str(node)) < 200]
        if known and (depth <= 0 or chance.random() < 0.25):
            return chance.choice(known)
        if depth <= 0:
            return Node("cast", dtype, (chance.choice(self._inputs),))
        node = self._operation(dtype, lambda dtype=dtype: self._node(dtype, depth - 1))
        self._made.append(node)
        return node

    def _operation(self, dtype, operand):
        chance = self._random
        if (draw := chance.random()) < 0.15:
            return Node("cast", dtype, (operand(chance.choice(DTYPES)),))
        if draw < 0.25:
            choice = chance.choice(["select", "if"])
            return Node(choice, dtype, (operand("bool"), operand(), operand()))
        if dtype == "bool":
            if draw < 0.45:
                kind = chance.choice(["and", "or", "not"])
                return Node(kind, dtype, tuple(operand() for _ in range(1 if kind == "not" else 2)))
            compared = chance.choice(self._inputs).dtype
            kind = chance.choice(list(COMPARISONS))
            return Node(kind, dtype, self._pair(compared, operand))
        if "float" in dtype:
            kind = chance.choice([*"+-*/+-*", "max", "min", "abs", "floor", "round", "sqrt"])
            if kind in UNARY and "float8" in dtype:  # TVM has no way to write these
                kind = "-"
        else:
            kind = chance.choice([*"+-*+-*%&^~", "//", "//", "<<", ">>", "max", "min"])
        if kind in UNARY:
            return Node(kind, dtype, (operand(),))
        first, second = self._pair(dtype, operand)
        if kind in ("//", "%") and (second.kind != "number" or not second.parts[0]):
            is_zero = Node("==", "bool", (second, Node("number", dtype, (0,))))
            second = Node("select", dtype, (is_zero, Node("number", dtype, (3,)), second))
        if kind in ("<<", ">>") and second.kind == "number":
            second = Node("number", dtype, (second.parts[0] % np.iinfo(dtype).bits,))
        node = Node(kind, dtype, (first, second))
        if kind in ("max", "min") and "float" in dtype:  # either zero may win, and this makes one
            return Node("+", dtype, (node, Node("number", dtype, (0.0,))))
        return node

    def _pair(self, dtype, operand):
        chance, first = self._random, operand(dtype)
        if dtype == "bool" or chance.random() < 0.55:
            return first, operand(dtype)
        if "float" in dtype:
            number = chance.choice(_NUMBERS)
            with np.errstate(all="ignore"):
                number = float(np.array(number).astype(dtype))
        else:
            limits = np.iinfo(dtype)
            number = chance.choice(
                [0, 1, 2, 3, 4, 6, 100, limits.max, *[-1, -7] * (limits.min < 0)]
            )
        pair = first, Node("number", dtype, (number,))
        return pair if chance.random() < 0.75 else pair[::-1]

    def _in_te(self, *inputs):
        def element(node):
            return lambda i: self._in_tvm(node, inputs, i)

        return [te.compute(inputs[0].shape, element(node)) for node in self.outputs]

    def _in_tvm(self, node, inputs, i):
        kind, dtype = node.kind, node.dtype
        if kind == "input":
            return inputs[node.parts[0]](i) if self.is_generic else inputs[node.parts[0]][i]
        if kind == "number":
            return tirx.const(node.parts[0], dtype)
        parts = [tirx.convert(self._in_tvm(part, inputs, i)) for part in node.parts]
        if kind == "cast":
            if self.is_generic:
                return parts[0].astype(dtype)
            return parts[0] if node.parts[0].dtype == dtype else tirx.Cast(dtype, *parts)
        if kind in ("select", "if"):
            return (tirx.Select if kind == "select" else te.if_then_else)(*parts)
        if kind in UNARY:
            return UNARY[kind][1](*parts)
        _, written, made = (BINARY | COMPARISONS)[kind]
        if self.is_generic and dtype not in NARROW and node.parts[0].dtype not in NARROW:
            pairs = zip(node.parts, parts, strict=True)  # with Python's own numbers
            parts = [old.parts[0] if old.kind == "number" else new for old, new in pairs]
        return (written if self.is_generic else made)(*parts)

    def _in_numpy(self, node):
        """A generic kernel computes narrow floats in float32, and a PrimFunc rounds each result."""
        kind, dtype = node.kind, node.dtype
        held = "float32" if dtype in NARROW else dtype
        if kind in ("input", "number"):
            value = self.arrays[node.parts[0]] if kind == "input" else np.array(node.parts, dtype)
            return value.astype(held)
        parts = [self._in_numpy(part) for part in node.parts]
        if kind == "cast":
            return cast(parts[0], dtype).astype(held)
        if kind in ("select", "if"):
            return np.where(*parts)
        result = (BINARY | COMPARISONS | UNARY)[kind][0](*parts)
        return result if self.is_generic else result.astype(dtype).astype(held)


def cast(values, dtype):
    """NumPy's cast. Where C leaves it undefined, this is what docs/values.md says."""
    if values.dtype.kind == "f" and "int" in dtype:
        bits = 64 if dtype in ("int64", "uint64", "uint32") else 32
        highest = 2**64 if dtype == "uint64" else 2 ** (bits - 1)
        whole = [
            int(x) if -(2 ** (bits - 1)) < x < highest else -(2 ** (bits - 1))
            for x in values.tolist()
        ]
        return np.array([x % 2**64 for x in whole], np.uint64).astype(dtype)
    if dtype in NARROW and values.dtype.kind != "f":
        return values.astype(np.float32).astype(dtype)
    return values.astype(dtype)


def samples(dtype, count, seed):
    """Ordinary numbers, with the type's extremes and special values among them."""
    chance = np.random.default_rng(seed)
    if dtype == "bool":
        return chance.random(count) < 0.5
    if "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        special = np.array(
            [low, low + 1, high, high - 1, high // 2 + 6, 0, 1, 2, 7, -(low < 0)], dtype
        )
        ordinary = chance.integers(low, high, count, dtype, endpoint=True)
        ordinary >>= chance.integers(0, np.iinfo(dtype).bits, count).astype(dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        extremes = [float(x) for x in (limits.max, limits.min, limits.smallest_subnormal)]
        with np.errstate(all="ignore"):
            special = np.array([*_NUMBERS, *extremes, 0.5, 2.5, 1e8]).astype(dtype)
            ordinary = (chance.normal(size=count) * 10.0 ** chance.integers(-3, 4, count)).astype(
                dtype
            )
    return np.where(chance.random(count) < 0.4, chance.choice(special, count), ordinary)
