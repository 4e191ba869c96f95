"""How soon a new process has its first result: `python -m benchmarks.starts`.

Each figure is from a process of its own, after its imports. The cache is in a temporary folder.
"""

import importlib
import os
import pickle
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import dlhub

EXAMPLE = Path(__file__).parents[1] / "examples" / "pretrained_model.py"
TOKENS = np.arange(1000, 1016, dtype=np.int32)[None]
TASKS = 100
Task = Callable[[], object]


def kernels(_: Path) -> Task:
    import torch
    from tvm import te, topi

    def rms_norm(x: te.Tensor, w: te.Tensor) -> te.Tensor:
        return x * topi.rsqrt(topi.sum(x * x, -1, keepdims=True) / x.shape[-1] + 1e-5) * w

    def gram(x: te.Tensor, w: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute([x.shape[0]] * 2, lambda i, j: te.sum(x[i, k] * x[j, k] * w[k], k))

    x, w = torch.randn(16, 32, requires_grad=True), torch.randn(32, requires_grad=True)
    made = [dlhub.kernel(f) for f in (rms_norm, gram, lambda x, w: topi.nn.softmax(x * w))]
    importlib.import_module("dlhub.adapters._torch._kernels")
    return lambda: [kernel(x, w).sum().backward() for kernel in made]


def model(_: Path) -> Task:
    program = runpy.run_path(str(EXAMPLE))["load_program"]()
    importlib.import_module("dlhub.adapters._torch._export")
    return lambda: dlhub.model(program)(TOKENS, np.ones_like(TOKENS))


def later_tasks(_: Path) -> Task:
    """What a Dask worker does for each task but the first, with a notebook's generic kernel."""
    import cloudpickle
    from tvm import topi

    kernel = dlhub.kernel(lambda x: x * topi.rsqrt(topi.sum(x * x, -1, keepdims=True)))
    kernel.defvjp(lambda inputs, outputs, grads: kernel(grads[0]))
    content, x = cloudpickle.dumps(kernel), np.ones((100, 4), np.float32)
    pickle.loads(content)(x)
    return lambda: [pickle.loads(content)(x) for _ in range(TASKS)]


def saving(folder: Path) -> Task:
    program = runpy.run_path(str(EXAMPLE))["load_program"]()
    return lambda: dlhub.save(folder / "embed.so", {"embed": dlhub.model(program)}, target="native")


def loading(folder: Path) -> Task:
    importlib.import_module("tvm_ffi")
    return lambda: dlhub.load(folder / "embed.so").embed(TOKENS, np.ones_like(TOKENS))


def onnx_runtime(_: Path) -> Task:
    import huggingface_hub
    import onnxruntime

    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = TOKENS.astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return lambda: onnxruntime.InferenceSession(path).run(None, inputs)


def clocks() -> np.ndarray:
    """The time, and the CPU time of this process and its children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time() + sum(children[:2])])


def in_a_new_process(prepare: Callable[[Path], Task], folder: str) -> np.ndarray:
    command = [sys.executable, "-m", "benchmarks.starts", prepare.__name__, folder]
    return np.array(subprocess.check_output(command, text=True).split()[-2:], float)


def row(label: str, ours: np.ndarray, peer: np.ndarray) -> None:
    cells = (f"{a:.3g} s / {b:.3g} s = {a / b:.2f}" for a, b in zip(ours, peer, strict=True))
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print("| Case | Time | CPU time |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for label, prepare in {"Three kernels with gradients": kernels, "MiniLM": model}.items():
            first, second = (in_a_new_process(prepare, folder) for _ in range(2))
            print(f"| {label}: the first process | {first[0]:.3g} s | {first[1]:.3g} s |")
            row(f"{label}: the second process / the first", second, first)
        in_a_new_process(saving, folder)
        loads = (in_a_new_process(prepare, folder) for prepare in (loading, onnx_runtime))
        row("A saved MiniLM / ONNX Runtime", *loads)
        each = in_a_new_process(later_tasks, folder) / TASKS * 1e3
        print(f"| A later task, with a gradient rule | {each[0]:.2g} ms | {each[1]:.2g} ms |")


if __name__ == "__main__":
    if sys.argv[1:]:
        os.environ["DLHUB_CACHE_DIR"] = f"{sys.argv[2]}/cache"
        task = globals()[sys.argv[1]](Path(sys.argv[2]))
        start = clocks()
        task()
        print(*clocks() - start)
    else:
        main()
