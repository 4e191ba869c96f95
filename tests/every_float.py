"""Prints each inline math function's worst error over every float32, and fails past 4 ULP.

pow gets every base, each with a random exponent. Name functions to check only those.
"""

import sys

import numpy as np

from support.accuracy import INLINE, TARGETS, exact, exponents_for, inline, worst_error

BATCH = 1 << 16


def worst_errors(name):
    kernels = {label: inline(name, target=target) for label, target in TARGETS.items()}
    worst, generator = dict.fromkeys(kernels, 0.0), np.random.default_rng(0)
    offsets = np.arange(BATCH, dtype=np.uint32)
    for first in range(0, 2**32, BATCH):
        x = (offsets + first).view(np.float32)
        arguments = (x, exponents_for(x, generator)) if name == "pow" else (x,)
        wanted = exact(name, *arguments)
        for label, kernel in kernels.items():
            worst[label] = max(worst[label], worst_error(kernel(*arguments), wanted))
    return worst


if __name__ == "__main__":
    errors = []
    for name in sys.argv[1:] or [*INLINE, "pow"]:
        worst = worst_errors(name)
        print(name, *(f"{label}: {error:.2f}" for label, error in worst.items()), flush=True)
        errors += worst.values()
    sys.exit(max(errors) > 4)
