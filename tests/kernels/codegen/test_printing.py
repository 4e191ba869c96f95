"""DLHUB_PRINT_PASSES shows the program after each pass."""

import re

import numpy as np
import pytest
import torch

import dlhub
from dlhub._compiler.compile import compiled
from dlhub._compiler.targets import CompileTarget
from dlhub._kernels.kernel import core_of
from support import kernels
from support.comparison import exported

X = np.float32([1, 2, 3])
ON_THE_CPU = ["factor_spreads", "check", "start_reductions", "refuse_empty"]


@pytest.fixture
def printed(monkeypatch, capsys):
    """Runs a function with a setting, and gives the passes that it printed, with their programs."""

    def run(setting, function):
        monkeypatch.setenv("DLHUB_PRINT_PASSES", setting)
        function()
        _, *parts = re.split(r"^# dlhub: after (\S+)\n", capsys.readouterr().err, flags=re.M)
        return parts[::2], parts[1::2]

    return run


def add():
    assert dlhub.kernel(kernels.add())(X, X).tolist() == [2, 4, 6]


def test_all_of_a_kernels_passes_are_printed_in_order(printed):
    names, programs = printed("all", add)
    assert names[:8] == ["read", *ON_THE_CPU, "declare", "cpu.load_constants", "cpu.schedule"]
    assert names[-1] == "cpu.dispatch"
    assert len(set(names)) == len(names)
    assert all("@T.prim_func" in program for program in programs)
    assert "T.vectorized" not in programs[6]
    assert "T.vectorized" in programs[7]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", []),
        ("cpu.mask, check", ["check", "cpu.mask"]),
        ("cpu.s*", ["cpu.schedule", "cpu.seal", "cpu.simplify"]),
    ],
)
def test_only_the_named_passes_are_printed(setting, expected, printed):
    assert printed(setting, add)[0] == expected


def test_a_kernel_is_printed_though_an_equal_one_has_been_compiled(printed):
    earlier = dlhub.kernel(kernels.add())
    earlier(X, X)
    assert printed("check", add)[0] == ["check"]


def test_the_passes_for_cuda_are_printed_once(printed):
    program = core_of(dlhub.kernel(kernels.matmul())).program
    job = program.job(CompileTarget("cuda").for_gpu("sm_90"), "matmul")
    names, programs = printed("all", lambda: compiled(job))
    assert names[:6] == [
        "read",
        "factor_spreads",
        "check",
        "cuda.schedule",
        "refuse_empty",
        "declare",
    ]
    assert names[-1] == "cuda.lower_host"
    assert len(set(names)) == len(names)
    assert "threadIdx.x" in programs[3]


@pytest.mark.parametrize(
    ("forward", "last"),
    [(lambda _, x: x.exp() + 1, "write_caller"), (lambda _, x: x[x > 1], "write_bytecode")],
    ids=["static", "on the VM"],
)
def test_a_models_kernels_take_the_same_passes(forward, last, printed):
    model = dlhub.model(exported(forward, torch.ones(3)))
    names, programs = printed("all", lambda: model(X))
    names = list(dict.fromkeys(names[names.index("fold_constants") :]))
    graph = ["fold_constants", "fuse", "copy_results"]
    assert names[:11] == [
        *graph,
        *ON_THE_CPU,
        "pack_weights",
        "allocate",
        last,
        "cpu.load_constants",
    ]
    assert "@R.function" in programs[0]
