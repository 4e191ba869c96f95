"""Print each suite as a Markdown table."""

import argparse
import importlib
import statistics

from benchmarks.timing import seconds_each

# name: (title, module, its function that yields the cases, the limit on their geometric mean)
SUITES = {
    "kernels": ("Kernels, against torch, Inductor and XLA", "kernels", "cases", 0.8),
    "first-calls": ("A kernel's first call, against jax.jit's", "kernels", "first_calls", None),
    "gradients": ("Forward and derived backward, against the same", "gradients", "training", 0.8),
    "chains": ("Chains of reductions, against the fastest peer", "chains", "forward", None),
    "chain-gradients": ("The same with derived backward", "chains", "training", None),
    "generic": ("Generic, mapped and tracked calls", "gradients", "calls", None),
    "jit-numpy": ("Functions under jit, against NumPy", "jit", "against_numpy", None),
    "jit-jax": ("Functions under jit, against jax.jit", "jit", "against_jax", None),
    "jit-torch": ("Functions under jit, against torch.compile", "jit", "against_torch", None),
    "jit-te": ("Functions under jit, against their twins in te", "jit", "against_te", None),
    "models": ("Models, against torch eager", "models", "cases", 1.5),
    "onnx": ("A model, against ONNX Runtime", "models", "against_onnx_runtime", None),
    "portable": ("Portable libraries, against code for this CPU", "libraries", "portable", 1.15),
    "calls": ("Calls, against tvm_ffi", "calls", "cases", None),
    "convert": ("Conversions, against from_dlpack", "conversions", "pairs", 0.5),
    "spellings": ("Spellings, against the unchecked way", "spellings", "cases", 1.0),
    "scaling": ("Scaling, large against small", "conversions", "scaling", None),
    "repack": ("Repacking, against the fastest framework", "repacking", "against_peers", 0.6),
    "copy": ("Repacking, against a plain copy", "repacking", "against_a_copy", 1.6),
    "write-back": ("Write-back, against NumPy and torch", "repacking", "write_back", 0.6),
    "libraries": ("Libraries and models", "libraries", "cases", None),
    "transforms": ("Transforms, against hand-written wrappers", "transforms", "cases", None),
    "bridges": ("Bridged training, against hand-written wrappers", "bridges", "cases", None),
    "gpu": ("Host time on a GPU", "gpu", "cases", None),
}
# In these suites' means a ratio counts for no less than this, lest one hopeless peer carry them.
FLOORS = dict.fromkeys(["kernels", "gradients", "jit-numpy", "jit-jax", "jit-torch"], 0.25)


def duration(seconds: float) -> str:
    scale, unit = next(
        pair
        for pair in [(1e9, "ns"), (1e6, "µs"), (1e3, "ms"), (1, "s")]
        if seconds * pair[0] < 999.5
    )
    return f"{seconds * scale:.3g} {unit}"


def verdict(ratio: float, limit: float | None) -> str:
    return (
        f"{ratio:.2f} | {'' if limit is None else limit}{' **over**' * (ratio > (limit or ratio))}"
    )


def run(name: str) -> None:
    title, module, function, mean_limit = SUITES[name]
    print(f"\n### {title}\n\n| Case | dlhub | Peer | Ratio | Limit |\n|---|---|---|---|---|")
    ratios = []
    for label, ours, peers, limit in getattr(
        importlib.import_module(f"benchmarks.{module}"), function
    )():
        mine, *theirs = seconds_each([ours, *(peers if isinstance(peers, tuple) else [peers])])
        ratios.append(mine / min(theirs))
        times = f"{duration(mine)} | {duration(min(theirs))}"
        print(f"| {label} | {times} | {verdict(ratios[-1], limit)} |", flush=True)
    if mean_limit:
        mean = statistics.geometric_mean(max(ratio, FLOORS.get(name, 0)) for ratio in ratios)
        print(f"| Geometric mean | | | {verdict(mean, mean_limit)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all but gpu")
    names = parser.parse_args().suites or [name for name in SUITES if name != "gpu"]
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    for name in names:
        run(name)
