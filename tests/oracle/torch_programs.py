"""Random torch programs of views, updates in place and arithmetic, as Python source.

Each statement is run eagerly as it is drawn, on every set of inputs. It is kept only if its values
are the same in any order of summation and with or without fused multiply-adds. So a model must
match eager torch exactly.
"""

import dataclasses
import math
import random

import torch

FLOATS = ("float32", "float32", "float64", "float16", "bfloat16")
DTYPES = (*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")


@dataclasses.dataclass
class Program:
    """The body of `forward(x, y)`. The first of `inputs` is the example for its export."""

    statements: list
    results: list
    inputs: list
    dynamic_axes: tuple

    @property
    def source(self):
        body = [*self.statements, f"return [{', '.join(self.results)}]"]
        return "\n    ".join(["def forward(x, y):", *body])

    @property
    def function(self):
        exec(self.source, names := {"torch": torch})
        return names["forward"]

    def __str__(self):
        types = [", ".join(f"{x.dtype}{list(x.shape)}" for x in each) for each in self.inputs]
        return "\n".join([self.source, f"dynamic axes: {self.dynamic_axes}", *types])


def programs(seed):
    """Endless programs, which the seed fixes."""
    rng = random.Random(seed)
    while True:
        yield _Author(rng).program()


def _values(rng, dtype, shape):
    dtype = getattr(torch, dtype)
    if dtype is torch.bool:
        usual = special = [False, True]
    elif dtype.is_floating_point:
        usual, special = [k / 4 for k in range(-16, 17)], [math.nan, math.inf, -math.inf, -0.0]
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        usual, special = range(max(low, -9), 10), [low, low + 1, high - 1, high]
    share = rng.choice([0, 0.1, 0.3])
    drawn = [
        rng.choice(special if rng.random() < share else usual) for _ in range(math.prod(shape))
    ]
    return torch.tensor(drawn, dtype=dtype).view(shape)


def _is_short(x):
    """Whether its finite values have so few bits that float32 multiplies and sums them exactly."""
    x = x.double().nan_to_num(0, 0, 0)
    return bool(((x.abs() <= 127) & (x * 16 == (x * 16).round())).all())


def _fits(x, dtype):
    """C leaves the cast of a float to an integer undefined unless it is in range."""
    if not x.is_floating_point() or dtype in (*FLOATS, "bool"):
        return True
    return bool(((x >= (0 if dtype == "uint8" else -127)) & (x <= 127)).all())


class _Author:
    """Writes one program. Each of its `_draw` methods gives a statement's text, or None."""

    def __init__(self, rng):
        self.rng, rank = rng, rng.choice([1, 2, 2, 2, 3])
        shape = rng.sample(range(2, 8), rank)
        self.dynamic_axes = tuple(axis for axis in range(rank) if rng.random() < 0.4)
        shapes = [shape, shape]
        if self.dynamic_axes:
            shapes[1:] = [self._resized(shape, sizes) for sizes in ([1], [1, 2, 3], range(2, 12))]
        dtypes = [rng.choice(DTYPES)] * 2 if rng.random() < 0.6 else rng.choices(DTYPES, k=2)
        self.inputs = [[_values(rng, dtype, each) for dtype in dtypes] for each in shapes]
        self.statements, self.names = ["a = x.clone()", "b = y.clone()"], ["a", "b"]
        self.scopes = self._run(self.statements)

    def _resized(self, shape, sizes):
        return [
            self.rng.choice(sizes) if i in self.dynamic_axes else n for i, n in enumerate(shape)
        ]

    def _run(self, statements):
        scopes = [{"torch": torch, "x": x.clone(), "y": y.clone()} for x, y in self.inputs]
        for scope in scopes:
            exec("\n".join(statements), scope)
        return scopes

    def program(self):
        draws = [self._draw_view] * 4 + [self._draw_update] * 3 + [self._draw_elementwise] * 3
        draws += [self._draw_copy] * 2 + [self._draw_cast, self._draw_reduction]
        length = self.rng.randint(5, 11)
        while len(self.statements) < length:
            draw = self.rng.choice(draws)
            operand = self.rng.choice(self.names[-2:] if self.rng.random() < 0.7 else self.names)
            if text := draw(operand):
                self._try(text, is_update=draw == self._draw_update)
        results = sorted({self.names[-1], *self.rng.choices(self.names, k=2)})
        return Program(self.statements, results, self.inputs, self.dynamic_axes)

    def _try(self, text, *, is_update):
        name = f"v{len(self.names)}"
        statement = text if is_update else f"{name} = {text}"
        try:
            scopes = self._run([*self.statements, statement])
        except (RuntimeError, IndexError, TypeError, ValueError):  # torch doesn't take it
            return
        if is_update or 0 < scopes[0][name].numel() <= 1000:
            self.statements.append(statement)
            self.names += [] if is_update else [name]
            self.scopes = scopes

    def _example(self, name):
        return self.scopes[0][name]

    def _axis(self, name):
        return self.rng.randrange(max(self._example(name).ndim, 1))

    def _is_exact(self, *names):
        """Whether their products and sums are, which integers' always are."""
        tensors = [scope[name] for scope in self.scopes for name in names]
        return not any(x.is_floating_point() for x in tensors) or all(map(_is_short, tensors))

    def _partner(self, name):
        """One that broadcasts to its shape. It may be the same."""
        shape = self._example(name).shape

        def fits(other):
            pairs = zip(reversed(other.shape), reversed(shape), strict=False)
            return other.ndim <= len(shape) and all(a in (1, b) for a, b in pairs)

        return self.rng.choice([each for each in self.names if fits(self._example(each))])

    def _number(self):
        return self.rng.choice([0, 1, 2, 3, 4, -1, -3, 0.5, -1.5])

    def _index(self, name):
        def one():
            start = self.rng.choice(["", "", 1, 2, -2, -3])
            end = self.rng.choice(["", "", 2, 5, 11, -1])
            sliced = f"{start}:{end}{self.rng.choice(['', '', ':2', ':3'])}"
            return self.rng.choice([sliced, sliced, sliced, ":", ":", "0", "-1"])

        return f"{name}[{', '.join(one() for _ in range(self._axis(name) + 1))}]"

    def _draw_view(self, v):
        i, j, rank = self._axis(v), self._axis(v), self._example(v).ndim
        order = self.rng.sample(range(rank), rank)
        return self.rng.choice(
            [
                *[self._index(v)] * 4,
                f"{v}.transpose({i}, {j})",
                f"{v}.permute({order})",
                f"{v}.permute({order}).reshape({self.rng.choice(['-1', f'{v}.shape'])})",
                f"{v}.permute({order}).contiguous()",
                f"{v}.flatten({min(i, j)}, {max(i, j)})",
                f"{v}.reshape({self.rng.choice(['-1', '-1, 2', '3, -1', f'-1, {v}.shape[0]'])})",
                f"{v}.unsqueeze({i})",
                f"{v}.squeeze({i})",
                f"{v}.expand(2, *{v}.shape)",
                f"{v}.diagonal({self.rng.randint(-1, 1)}, {i}, {j})",
                f"{v}.chunk(2, {i})[{self.rng.choice([0, -1])}]",
            ]
        )

    def _draw_copy(self, v):
        i, times = self._axis(v), self.rng.randint(2, 3)
        repeats = [times if axis == i else 1 for axis in range(self._example(v).ndim)]
        return self.rng.choice(
            [
                *[f"{v}.flip({i})"] * 2,
                f"{v}.repeat({repeats})",
                f"{v}.repeat_interleave({times}, {self.rng.choice([i, None])})",
                f"{v}.roll({self.rng.randint(-3, 3)}, {i})",
                f"torch.cat([{v}, {self._partner(v)}], {i})",
                f"torch.stack([{v}, {self._partner(v)}], {i})",
            ]
        )

    def _draw_update(self, v):
        if any(0 in scope[v].stride() for scope in self.scopes):
            return None  # its elements share memory, so torch leaves the result undefined
        w, k = self._partner(v), self._number()
        other = self.rng.choice([k, f"{w}.clone()"])  # so it does where an operand overlaps
        part = self._index(v)
        choices = [
            f"{v}.add_({other})",
            f"{v}.sub_({other})",
            f"{v}.neg_()",
            f"{v}.relu_()",
            f"{v}.clamp_(min={k})",
            f"{v}.masked_fill_({w} > 0, {k})",
            f"{v}[{v} < 1] = {k}",
            f"{part} = {k}",
            f"{part} += {k}",
            f"{part}.zero_()",
            f"{part} = {part}.flip(0)",
        ]
        if self._is_exact(v, w) and (isinstance(k, int) or self._example(v).is_floating_point()):
            choices += [f"{v}.mul_({other})", f"{part} *= {k}"]
        if all(_fits(scope[w], str(scope[v].dtype)[len("torch.") :]) for scope in self.scopes):
            choices.append(f"{v}.copy_({w}.clone())")
        return self.rng.choice(choices)

    def _draw_elementwise(self, v):
        w, k, compare = self._partner(v), self._number(), self.rng.choice(COMPARISONS)
        other = self.rng.choice([k, w, w])
        choices = [
            f"{v} + {other}",
            f"{v} - {other}",
            f"{v} - {v}",
            f"({v} + {w}) - {v}",
            f"{v} * 0",
            f"-{v}",
            f"{v}.abs()",
            f"{v}.relu()",
            f"{v} {compare} {other}",
            f"{v} {compare} {v}",
            f"torch.where({v} {compare} {other}, {v}, {self.rng.choice([k, w])})",
            f"{v}.clamp({k}, {k + 2})",
            f"torch.{self.rng.choice(['maximum', 'minimum'])}({v}, {w})",
            f"{v} / {self.rng.choice([2, 4])}",
        ]
        if self._is_exact(v, w):
            choices += [f"{v} * {w}", f"{v} * 4 // 4", f"{v} // 3", f"{v} % 3"]
        return self.rng.choice(choices)

    def _draw_cast(self, v):
        dtype = self.rng.choice(DTYPES)
        return all(_fits(scope[v], dtype) for scope in self.scopes) and f"{v}.to(torch.{dtype})"

    def _draw_reduction(self, v):
        names = ["amax", "amin", "argmax", "argmin", "any", "all"]
        name = self.rng.choice(names + ["sum", "sum", "cumsum"] * self._is_exact(v))
        keep = ", keepdim=True" if name != "cumsum" and self.rng.random() < 0.5 else ""
        return f"{v}.{name}({self._axis(v)}{keep})"
