"""Continues a prompt with distilgpt2, compiled by TVM, with its KV cache in NumPy arrays.

One program reads the whole prompt in its first call, and one new token in each later call.
The first run downloads the model (350 MB) from Hugging Face.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import dlhub

NAME = "distilbert/distilgpt2"
PROMPT = "In the morning, the old lighthouse keeper"
NEW_TOKENS = 20

Cache = list[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values


class Step(torch.nn.Module):
    """The scores of the token after `ids`, and the cache with `ids` added."""

    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, ids: torch.Tensor, cache: Cache) -> tuple[torch.Tensor, Cache]:
        output = self.net(ids, past_key_values=DynamicCache(cache), logits_to_keep=1)
        return output.logits[0, -1], [(x.keys, x.values) for x in output.past_key_values.layers]

    def blank_cache(self, length: int) -> Cache:
        config = self.net.config
        shape = (1, config.n_head, length, config.n_embd // config.n_head)
        return [(torch.zeros(shape), torch.zeros(shape)) for _ in range(config.n_layer)]


def compile_step(step: Step) -> dlhub.Model:
    # torch takes a size of 0 or 1 in an example for fixed. The model accepts those all the same.
    ids, cache = torch.zeros(1, 3, dtype=torch.long), step.blank_cache(2)
    new, seen = (
        torch.export.Dim(name, max=step.net.config.n_positions) for name in ("new", "seen")
    )
    sizes = {"ids": {1: new}, "cache": [({2: seen}, {2: seen})] * len(cache)}
    return dlhub.model(torch.export.export(step, (ids, cache), dynamic_shapes=sizes))


def continuation(model: dlhub.Model, ids: np.ndarray, cache: Cache) -> Iterator[int]:
    """The likeliest token, again and again."""
    while True:
        scores, cache = model(ids, cache, to="numpy")
        ids = scores.argmax().reshape(1, 1)
        yield ids.item()


def main(prompt: str = PROMPT) -> None:
    step, tokenizer = Step().eval(), AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(prompt, return_tensors="np")["input_ids"]
    tokens = continuation(compile_step(step), ids, step.blank_cache(0))
    text = [next(tokens)]  # this call compiles the model
    start = time.perf_counter()
    text += [next(tokens) for _ in range(NEW_TOKENS - 1)]
    seconds = time.perf_counter() - start
    print(repr(prompt + tokenizer.decode(text)))
    print(f"{(NEW_TOKENS - 1) / seconds:.0f} tokens a second")

    expected = step.net.generate(
        torch.from_numpy(ids), max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.eos_token_id
    )[0, ids.size :].tolist()
    np.testing.assert_equal(text[: len(expected)], expected)
    print("torch generates the same")


if __name__ == "__main__":
    main(*sys.argv[1:2])
