"""Random programs of several computes, as text that runs both in te and in torch.

In torch each index is a grid of integers, so the two share nothing but the text.
"""

import functools
import random

import torch
from tvm import te, topi

import dlhub

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_SIZES = (1, 2, 3, 5, 8, 11, 17, 37)
_MAX_IRREGULAR = 3  # each clamp or wrap multiplies the cases of a derivative
_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype))


class InTe:
    sin, tanh, where = map(staticmethod, (te.sin, te.tanh, te.if_then_else))
    maximum, minimum = map(staticmethod, (te.max, te.min))
    compute = staticmethod(te.compute)

    @staticmethod
    def reduce(kind, shape, lengths, term):
        axes = [te.reduce_axis((0, length)) for length in lengths]
        reducer = {"sum": te.sum, "amax": te.max, "amin": te.min, "prod": _PRODUCT}[kind]
        return te.compute(shape, lambda *i: reducer(term(*i, *axes), axes))

    @staticmethod
    def search(kind, x):
        return getattr(topi, kind)(x, 1).astype("int64")

    @staticmethod
    def padded(x, *index):
        inside = te.all(*(te.all(i >= 0, i < n) for i, n in zip(index, x.shape, strict=True)))
        return te.if_then_else(inside, x(*index), te.const(0, x.dtype))


class InTorch:
    sin, tanh, where = map(staticmethod, (torch.sin, torch.tanh, torch.where))

    @staticmethod
    def maximum(a, b):
        return torch.maximum(*InTorch._alike(a, b))

    @staticmethod
    def minimum(a, b):
        return torch.minimum(*InTorch._alike(a, b))

    @staticmethod
    def compute(shape, element):
        return element(*torch.meshgrid(*map(torch.arange, shape), indexing="ij")).expand(shape)

    @staticmethod
    def reduce(kind, shape, lengths, term):
        terms = InTorch.compute((*shape, *lengths), term).flatten(len(shape))
        return getattr(terms, kind)(-1).to(terms.dtype)

    @staticmethod
    def search(kind, x):
        return getattr(x, kind)(1)

    @staticmethod
    def padded(x, *index):
        index = [torch.as_tensor(i) for i in index]
        clamped = [i.clamp(0, n - 1) for i, n in zip(index, x.shape, strict=True)]
        inside = functools.reduce(torch.logical_and, map(torch.eq, index, clamped))
        return torch.where(inside, x[tuple(clamped)], 0)

    @staticmethod
    def _alike(a, b):
        dtype = a.dtype if isinstance(a, torch.Tensor) else getattr(b, "dtype", None)
        return (x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=dtype) for x in (a, b))


class Program:
    """A function of `x[n, m]`, `y[m]` and `ids[n]`, whose entries are below `m`.

    With `is_smooth` it has math functions and no search, and is for derivatives. Otherwise its
    arithmetic is exact on small whole numbers, in whatever order it is done.
    """

    def __init__(self, seed, *, is_smooth, sizes=_SIZES):
        self._random = chance = random.Random(f"{seed} {is_smooth}")
        self._is_smooth, self._irregular = is_smooth, 0
        self.dtype = torch.float64 if is_smooth else chance.choice(FLOATS * 2 + INTEGERS)
        self.schedule = chance.random() < 0.85
        self._sizes = {name: chance.choice(sizes) for name in "nm"}
        self._static = {name for name in "nm" if chance.random() < 0.45}
        self._shapes = {"x": ("n", "m"), "y": ("m",)}
        lines = [self._stage(f"t{i}") for i in range(chance.randint(1, 3))]
        results = [name := list(self._shapes)[-1]]
        if not is_smooth and len(self._shapes[name]) == 2 and chance.random() < 0.4:
            results.append(f"o.search({chance.choice(['argmax', 'argmin'])!r}, {name})")
        body = "\n    ".join(["n, m = x.shape", *lines, f"return [{', '.join(results)}]"])
        self.text = f"def program(o, x, y, ids):\n    {body}"
        exec(self.text, names := {})
        self._function = names["program"]

    def __str__(self):
        return f"{self.dtype} {self._sizes} static={self._static} {self.schedule=}\n{self.text}"

    def kernel(self):
        n, m = (self._sizes[name] if name in self._static else name for name in "nm")
        signature = f"x: T[{n}, {m}], y: T[{m}], ids: int64[{n}]"
        return dlhub.kernel(lambda *x: self._function(InTe, *x), signature, schedule=self.schedule)

    def expected(self, x, y, ids):
        """Half types are computed in float32, and rounded in the results."""
        wide = [each.float() if each.dtype in FLOATS[2:] else each for each in (x, y)]
        first, *others = self._function(InTorch, *wide, ids)
        return (first.to(x.dtype), *others) if others else first.to(x.dtype)

    def arguments(self, attempt=0):
        """The first attempt has the program's own sizes, and the others vary the symbolic ones."""
        chance = random.Random(f"{self.text} {attempt}")
        is_kept = {name: not attempt or name in self._static for name in "nm"}
        n, m = (self._sizes[name] if is_kept[name] else chance.choice(_SIZES) for name in "nm")
        generator = torch.Generator().manual_seed(chance.getrandbits(32))
        x, y = (self._values(shape, generator, chance) for shape in ((n, m), (m,)))
        return x, y, torch.randint(m, (n,), generator=generator)

    def _values(self, shape, generator, chance):
        if self._is_smooth:
            return torch.randn(shape, generator=generator, dtype=self.dtype)
        values = torch.randint(-2, 3, shape, generator=generator).to(self.dtype)
        if self.dtype in FLOATS:
            special = torch.tensor([torch.nan, torch.inf, -torch.inf, -torch.inf], dtype=self.dtype)
        else:
            limits = torch.iinfo(self.dtype)
            special = torch.tensor(
                [limits.min, limits.max, limits.max // 2 + 6, 0], dtype=self.dtype
            )
        is_special = torch.rand(shape, generator=generator) < chance.choice([0, 0.03, 0.3, 1])
        return torch.where(
            is_special, special[torch.randint(4, shape, generator=generator)], values
        )

    def _stage(self, name):
        chance = self._random
        shape = tuple(self._length() for _ in range(chance.choice([1, 2, 2])))
        loops = dict(zip("ij", shape, strict=False))
        if chance.random() < 0.5:
            line = f"o.compute({_tuple(shape)}, lambda {', '.join(loops)}: {self._value(loops, 2)})"
        else:
            lengths = [
                chance.choice(["n", "m", "2", "3", "9"]) for _ in range(chance.choice([1, 1, 2]))
            ]
            kind = chance.choice(["sum", "sum", "sum", "amax", "amin", "prod"])
            if kind == "prod":
                lengths = [chance.choice("23")]
            loops |= dict(zip("rs", lengths, strict=False))
            term = self._value(loops, 1)
            line = f"o.reduce({kind!r}, {_tuple(shape)}, {_tuple(lengths)}, "
            line += f"lambda {', '.join(loops)}: {term})"
        self._shapes[name] = shape
        return f"{name} = {line}"

    def _length(self):
        return self._random.choice([*"nmnmnm", "(n + 1) // 2", "m + 3", "2 * m", "4"])

    def _value(self, loops, depth):
        chance = self._random
        if not depth:
            return self._load(loops)
        a, b = self._value(loops, depth - 1), self._value(loops, chance.randrange(depth))
        forms = [a, f"({a} + {b})", f"({a} - {b})", f"{a} * {b}", f"{a} * {b}"]
        forms += [f"o.maximum({a}, {b})", f"o.minimum({a}, 1)", f"(({a} + {b}) - {a})"]
        forms += [f"o.where({self._load(loops)} > 0, {a}, {b})", f"({a} * 0 + {b})"]
        if self._is_smooth:
            forms += [f"o.sin({a})", f"o.tanh({a}) * {b}", f"{a} / (2 + o.sin({b}))"]
        elif self.dtype in INTEGERS:
            forms += [f"({a} * 4 // 4)", f"({a} * 6 % 3)", f"o.where({a} + 1 > {a}, {a}, {b})"]
        else:
            forms += [f"o.where({a} != {b}, {a}, {self._load(loops)})"]
        return chance.choice(forms)

    def _load(self, loops):
        chance = self._random
        name = chance.choice([*self._shapes, *[list(self._shapes)[-1]] * 2])
        if chance.random() < 0.12:
            shifted = (
                f"{chance.choice(list(loops))} - {chance.randrange(3)}" for _ in self._shapes[name]
            )
            return f"o.padded({name}, {', '.join(shifted)})"
        return f"{name}[{', '.join(self._index(loops, size) for size in self._shapes[name])}]"

    def _index(self, loops, size):
        """One that lies within `size`."""
        chance, last = self._random, f"{size} - 1"
        if (fitting := [loop for loop in loops if loops[loop] == size]) and chance.random() < 0.8:
            i, by = chance.choice(fitting), chance.choice([2, 3, 5])
            forms = [
                f"{last} - {i}",
                f"{i} // {by}",
                f"({last} - {i}) // {by}",
                f"({i} + 1) % ({size})",
            ]
            return chance.choice([i] * 5 + forms)
        self._irregular += 1
        if self._is_smooth and self._irregular > _MAX_IRREGULAR:
            return chance.choice(fitting or ["0", last])
        i, other, by = (
            chance.choice(list(loops)),
            chance.choice(list(loops)),
            chance.choice([2, 3, 5]),
        )
        reverse = f"({loops[i]} - 1 - {i})"
        free = [i, f"{i} + {other}", f"{i} * 2 + 1", f"({i} + 3) // {by}", f"{reverse} // {by}"]
        free = chance.choice([*free, f"{reverse} % {by}", f"{i} - {other}", f"({i} - 4) // {by}"])
        forms = [f"({free}) % ({size})", f"o.minimum(o.maximum({free}, 0), {last})"] * 2
        if size == "m" and (rows := [loop for loop in loops if loops[loop] == "n"]):
            forms += [f"ids[{chance.choice(rows)}]"] * 3
        return chance.choice(forms)


def _tuple(items):
    return f"({', '.join(items)},)"
