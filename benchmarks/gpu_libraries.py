"""dlhub's code for the GPU's problems and networks: compiled here, or taken from the bundle."""

import functools
import re
from pathlib import Path
from typing import Any

import dlhub
from benchmarks.gpu_networks import NETWORKS
from benchmarks.gpu_workloads import CASES, PROBLEMS
from tests.support.gpu_kernels import bundled

# A model is exported at the sizes of the first problem that has its name.
_SOURCES = {each.name: each for each in reversed(PROBLEMS.values())} | NETWORKS
NAMES = [*dict.fromkeys(each.name for each in PROBLEMS.values()), *NETWORKS]


@functools.cache
def function_of(name: str) -> Any:
    library = bundled(_stem(name))
    return _SOURCES[name].compiled() if library is None else library.function


def save(folder: Path, name: str, architecture: str) -> None:
    gradients = any(case.is_gradient and case.problem.name == name for case in CASES.values())
    path, functions = folder / f"{_stem(name)}-{architecture}.so", {"function": function_of(name)}
    dlhub.save(path, functions, target=f"cuda:{architecture}", gradients=gradients)


def _stem(name: str) -> str:
    return re.sub(r"\W+", "_", name)
