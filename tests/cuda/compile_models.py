"""Compiles the benchmark's pretrained models for GPUs, with no GPU. It downloads them once."""

import argparse
import tempfile
import time
from pathlib import Path

import dlhub
from benchmarks.models import MODELS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}; by default, all")
    parser.add_argument("--architectures", nargs="+", default=["sm_80", "sm_90"])
    parser.add_argument("--dynamic", action="store_true", help="export with dynamic sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - MODELS.keys():
        parser.error(f"no model is called {min(unknown)}")
    for name in options.names or MODELS:
        pretrained = MODELS[name]
        model = dlhub.model(pretrained.exported(pretrained.load(), is_dynamic=options.dynamic))
        for architecture in options.architectures:
            start = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                dlhub.save(
                    Path(folder, "model.so"), {"model": model}, target=f"cuda:{architecture}"
                )
            print(f"{name}, {architecture}: {time.process_time() - start:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
