"""Saves SmolLM2-360M as one library, and generates text from that with neither torch nor TVM.

    python examples/language_model.py save smollm.so       # downloads 0.7 GB, and writes 1.4 GB
    python examples/language_model.py generate smollm.so   # needs only dlhub and `tokenizers`
    python examples/language_model.py torch                # the same text from torch

To stay short it keeps no keys and values: each step reads the whole text again.
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import dlhub

NAME = "HuggingFaceTB/SmolLM2-360M"
PROMPT, NEW_TOKENS = "The three largest planets of the solar system are", 20
START = time.perf_counter()


def load_module():
    """A torch module from token ids to the scores of the next token."""
    import torch
    from transformers import AutoModelForCausalLM

    class NextToken(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.language_model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.language_model(ids, use_cache=False, logits_to_keep=1).logits

    return NextToken().eval().requires_grad_(False)


def save(path: Path) -> None:
    import torch

    example, tokens = torch.ones(1, 8, dtype=torch.int64), torch.export.Dim("tokens", max=512)
    program = torch.export.export(load_module(), (example,), dynamic_shapes=({1: tokens},))
    report("exported")
    model = dlhub.model(program)
    report("made")
    dlhub.save(path, {"next_token": model}, target="native")
    path.chmod(0o444)  # so that `load` maps its weights
    report(f"saved {path.stat().st_size >> 20} MiB")


def generate(next_token: Callable[[np.ndarray], np.ndarray]) -> None:
    report("loaded")
    tokenizer = Tokenizer.from_pretrained(NAME)
    ids = tokenizer.encode(PROMPT).ids
    for _ in range(NEW_TOKENS):
        ids.append(int(next_token(np.array([ids])).argmax()))
    print(tokenizer.decode(ids))
    report("generated")


def report(event: str) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{event} after {time.perf_counter() - START:.1f} s, with a peak of {peak} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("command", choices=["save", "generate", "torch"])
    parser.add_argument("path", type=Path, nargs="?", default=Path("smollm.so"))
    arguments = parser.parse_args()
    if arguments.command == "save":
        save(arguments.path)
    elif arguments.command == "generate":
        generate(dlhub.load(arguments.path).next_token)
    else:
        generate(dlhub.bridge(load_module(), "torch"))


if __name__ == "__main__":
    main()
