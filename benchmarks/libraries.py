"""What saving and loading adds to a kernel's call, and what dlhub adds to a model's."""

import functools
import pickle
import runpy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tvm import te

import dlhub
from benchmarks.workloads import WORKLOADS
from dlhub._kernels.kernel import core_of
from dlhub._kernels.models.model import model_parts

Case = tuple[str, Callable[[], object], Callable[[], object], float]
EXAMPLE = Path(__file__).parents[1] / "examples" / "pretrained_model.py"


def cases() -> Iterator[Case]:
    """Each case: its label, dlhub's call, its peer's, and the highest ratio of their times."""
    with tempfile.TemporaryDirectory() as folder:
        yield loaded_kernel(Path(folder, "add.so"))
        yield whole_model(Path(folder, "embed.so"))


def portable() -> Iterator[Case]:
    """A pickle is a portable library. Its peer is the kernel that it was made from."""
    for name, workload in WORKLOADS.items():
        native, arrays = dlhub.kernel(workload.function()), workload.arrays()
        arrays.append(native(*arrays))
        loaded = pickle.loads(pickle.dumps(native))
        yield name, functools.partial(loaded, *arrays), functools.partial(native, *arrays), 1.15


def loaded_kernel(path: Path) -> Case:
    n = te.var("n")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    compiled = dlhub.kernel(te.create_prim_func([a, b, te.compute((n,), lambda i: a[i] + b[i])]))
    dlhub.save(path, {"add": compiled})
    loaded = dlhub.load(path).add
    x, y, z = (np.ones(16, np.float32) for _ in range(3))
    return (
        "loaded kernel / compiled kernel",
        lambda: loaded(x, y, z),
        lambda: compiled(x, y, z),
        1.1,
    )


def whole_model(path: Path) -> Case:
    example = runpy.run_path(str(EXAMPLE))
    dlhub.save(path, {"embed": dlhub.model(example["load_program"]())}, target="native")
    embed = dlhub.load(path).embed
    raw = core_of(model_parts(embed)[0]).build_for(dlhub.Device("cpu")).function
    arrays = example["tokenize"](example["SENTENCES"][:1])
    tensors = dlhub.convert([*arrays, embed(*arrays)], "tvm", copy=True)
    return "MiniLM / its bare function", lambda: embed(*arrays), lambda: raw(*tensors), 1.05
