"""Random straight-line programs that NumPy and torch both run, with views and writes.

A program is source text, so that a failure prints something to paste. `np` in it is either library.
"""

import math
import random

import numpy as np
import torch

# `{a}` and `{b}` are earlier values, `{key}` indexes `{a}`, and `{axis}` is one of its axes.
EXPRESSIONS = [
    *("{a} + {b}", "{a} * {b}", "{a} - 2 * {b}", "{a} / (1 + {b} ** 2)", "np.tanh({a})"),
    *("np.where({a} > 0.1, {a}, {b})", "np.sin({a}) * {a}.shape[{axis}]", "{a} @ {b}"),
    *("{a}[{key}]", "{a}[{key}]", "{a}[..., ids]", "{a}.swapaxes(0, {axis})", "{a}.reshape(-1)"),
    *("{a}.sum({axis})", "{a}.mean({axis}, keepdims=True)", "np.amax({a}, {axis})"),
    *("np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}], {axis})"),
    *(
        "np.roll({a}, 2, {axis})",
        "np.flip({a}, ({axis},)) * 1",
        "np.tile({a}, (2,))",
        "np.tril({a}[None])",
    ),
    *(
        "np.expm1(np.atan({a}))",
        "np.diff({a}, 1, {axis})",
        "np.einsum('...i,...j->...ji', {a}, {b})",
    ),
]
# torch refuses operands that overlap their target, so each value here is a new array.
WRITES = ["{a}[{key}] = {b} * 1", "{a}[{key}] *= 0.5", "{a} += {b} * 1", "{a}[{a} < 0] = 0.25"]
ENTRIES = [":", ":", "1:", ":-1", "::2", "1:-1", "-2:", "0", "-1", "None", ":3"]


def program(seed, length=8):
    """The source of `f(x, y, ids)`, and arguments for it."""
    chance, generator = random.Random(seed), np.random.default_rng(seed)
    shape = [chance.randint(1, 5) for _ in range(chance.randint(1, 3))]
    other = [chance.choice([n, n, 1]) for n in shape[chance.randrange(len(shape)) :]]
    arrays = [*map(generator.standard_normal, (shape, other)), np.array([0, -1, 0])]
    lines, names = ["v0 = x * 1", "v1 = y * 1"], ["v0", "v1"]
    while len(lines) < length + 2:
        values = _values(lines, arrays)
        a, b, new = chance.choice(names[-3:]), chance.choice(names), f"v{len(names)}"
        key = ", ".join(chance.choices(ENTRIES, k=chance.randint(1, values[a].ndim)))
        is_write = chance.random() < 0.25
        line = chance.choice(WRITES) if is_write else f"{new} = {chance.choice(EXPRESSIONS)}"
        line = line.format(a=a, b=b, key=key, axis=chance.randrange(values[a].ndim))
        try:
            result = _values([*lines, line], arrays)[a if is_write else new]
        except (ValueError, IndexError):
            continue
        if 0 < result.ndim <= 4 and 0 < result.size <= 600:
            lines.append(line)
            names += [] if is_write else [new]
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(names[-3:])}, v0"])
    return f"def f(x, y, ids):\n{body}", arrays


def _values(lines, arrays):
    values = dict(zip(("x", "y", "ids"), arrays, strict=True), np=np)
    exec("\n".join(lines), values)
    return values


def function(source, library):
    names = {"np": library}
    exec(source, names)
    return names["f"]


def weights_for(result):
    return np.cos(np.arange(math.prod(result.shape), dtype=float)).reshape(tuple(result.shape))


def gradients(f, arrays):
    """Of the sum of every result, each weighted by `weights_for` it."""
    x, y, ids = map(torch.tensor, arrays)
    results = f(x.requires_grad_(), y.requires_grad_(), ids)
    loss = sum((each * torch.tensor(weights_for(each))).sum() for each in results)
    return torch.autograd.grad(loss, (x, y), materialize_grads=True)


def gradients_in_torch(source, arrays):
    # torch keeps what it needs for a gradient, whatever is written over it.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return gradients(function(source, torch), arrays)
