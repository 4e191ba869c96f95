"""Call xgrammar's CPU kernel, which is published for torch, on the logits of NumPy and JAX.

It needs xgrammar and dlhub's `jax` extra. A made-up model likes "maybe" best, and a grammar that
allows only "yes" or "no", and then a full stop, overrules it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
import xgrammar

import dlhub

WORDS = ["maybe", "no", "yes", ".", "<end>"]
LIKING = np.float32([[5, 3, 4, 2, 1]])

# NumPy's logits are shared with torch, so the kernel masks them where they lie.
mask_in_place = dlhub.bridge(xgrammar.apply_token_bitmask_inplace, "torch")


def masked(logits: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    logits = logits.clone()  # JAX's arrays never change
    xgrammar.apply_token_bitmask_inplace(logits, allowed)
    return logits


def choose_in_numpy(allowed: np.ndarray) -> int:
    logits = LIKING.copy()
    mask_in_place(logits, allowed)
    return int(logits.argmax())


@jax.jit
def choose_in_jax(allowed: jax.Array) -> jax.Array:
    return dlhub.bridge(masked, "torch", readonly=True)(jnp.asarray(LIKING), allowed).argmax()


def decode(choose: Callable[[np.ndarray], int | jax.Array]) -> str:
    vocabulary = xgrammar.TokenizerInfo(WORDS, stop_token_ids=WORDS.index("<end>"))
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_grammar('root ::= ("yes" | "no") "."')
    matcher = xgrammar.GrammarMatcher(grammar)
    words = []
    while not matcher.is_terminated():
        allowed = np.empty(xgrammar.get_bitmask_shape(1, len(WORDS)), np.int32)
        matcher.fill_next_token_bitmask(allowed)
        token = int(choose(allowed))
        matcher.accept_token(token)
        words.append(WORDS[token])
    return " ".join(words)


if __name__ == "__main__":
    print("NumPy:", decode(choose_in_numpy))
    print("JAX:", decode(choose_in_jax))
