"""A build's key changes with all that its code depends on, and equal builds are compiled once."""

import gc
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from numpy.testing import assert_allclose
from tvm import te

import dlhub
from dlhub._base.devices import CPU
from dlhub._compiler import compile as route
from dlhub._compiler import keys
from dlhub._compiler.cuda.compilers import Nvcc
from dlhub._compiler.jobs import CompileOptions, Job, JobKind
from dlhub._compiler.targets import CompileTarget
from dlhub._cuda.driver import Version
from dlhub._kernels.kernel import core_of
from dlhub._signatures.signature import Strides
from support.comparison import exported
from support.models import dense
from support.processes import run_python

X = np.float32([1, 2, 3])


def scaling(factor=2.0, name="x", size="n", dtype="float32"):
    x = te.placeholder((te.var(size),), dtype, name)
    return te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] * factor, "y")])


def job_of(function=None, architecture=None):
    program = core_of(dlhub.kernel(scaling() if function is None else function)).program
    gpu = architecture and CompileTarget("cuda").for_gpu(architecture)
    return program.job(gpu or program.target_for(CPU))


def key_of(job):
    return keys.build_key(job, job.module)


def assert_all_differ(found):
    assert None not in found
    assert len(set(found)) == len(found)


@pytest.fixture
def generated(monkeypatch):
    """The names of the programs whose machine code is generated, in order."""
    names, generate = [], route._generate

    def noting(job, lowered):
        if job.kind is not JobKind.CONSTANT:
            names.append(job.name)
        return generate(job, lowered)

    monkeypatch.setattr(route, "_generate", noting)
    return names


def test_the_key_follows_the_program():
    def with_table(values):
        return scaling().with_attr("table", tvm.runtime.tensor(np.float32(values)))

    functions = [
        scaling(),
        scaling(float(np.nextafter(np.float32(2), 3))),
        scaling(dtype="float64"),
        scaling(name="a.b"),  # TVMScript prints these two alike, and messages don't
        scaling(name="a_b"),
        scaling(size="m"),
        scaling().with_attr("global_symbol", "other"),
        with_table([1, 2]),
        with_table([1, 3]),
    ]
    assert_all_differ([key_of(job_of(function)) for function in functions])
    assert key_of(job_of(scaling())) == key_of(job_of(scaling()))


def test_the_key_follows_every_field_of_the_job_and_of_the_options():
    job = job_of()
    options = {"target": CompileTarget("cpu"), "align": 64, "strided": True, "schedule": False}
    changes = {
        "kind": JobKind.CONSTANT,
        "name": "other",
        "module": job_of(scaling(3.0)).module,
        "target": tvm.target.Target("llvm"),
        "symbol": "other",
        "to_link": True,
        "strides": {0: Strides.STRIDED},
        "entry": "other",
        "bounds": [{"lowest": 2}],
    }
    assert options.keys() == {field.name for field in fields(CompileOptions)}
    assert {*changes, "options"} == {field.name for field in fields(Job)}
    jobs = [replace(job, **{name: value}) for name, value in changes.items()]
    jobs += [replace(job, options=CompileOptions(**{n: value})) for n, value in options.items()]
    assert_all_differ(list(map(key_of, [job, *jobs])))


def test_the_key_follows_the_cpus_features_and_the_gpus_architecture():
    cpus = [{"mcpu": "x86-64-v3"}, {"mcpu": "x86-64-v4"}, {"mcpu": "x86-64-v3", "mattr": ["-fma"]}]
    jobs = [replace(job_of(), target=tvm.target.Target({"kind": "llvm", **cpu})) for cpu in cpus]
    jobs += [job_of(architecture=name) for name in ("sm_80", "sm_90")]
    assert_all_differ(list(map(key_of, jobs)))


def test_the_key_follows_the_pass_context():
    contexts = [
        {},
        {"opt_level": 3},
        {"config": {"tirx.disable_vectorize": True}},
        {"config": {"tirx.UnrollLoop": {"auto_max_step": 4}}},
        {"config": {"tirx.UnrollLoop": {"auto_max_step": 5}}},
    ]
    job, found = job_of(), []
    for context in contexts:
        with tvm.transform.PassContext(**context):
            found.append(key_of(job))
    assert_all_differ(found)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (tvm, "__version__", "0.99"),
        (tvm_ffi, "__version__", "0.99"),
        (keys.codegen, "llvm_version_major", lambda: 99),
        (keys, "_OWN_SOURCE", "edited"),
    ],
    ids=["TVM", "tvm-ffi", "LLVM", "dlhub"],
)
def test_the_key_follows_the_tools(owner, name, value, monkeypatch):
    job = job_of()
    before = key_of(job)
    monkeypatch.setattr(owner, name, value)
    assert_all_differ([before, key_of(job)])


def test_any_edit_of_the_checkout_is_seen(tmp_path):
    package = Path(dlhub.__file__).parent
    copy = shutil.copytree(
        package, tmp_path / "a", symlinks=True, ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    found = [keys.source_hash(copy)]
    assert found == [keys.source_hash(package)]
    for name in ("_compiler/cpu/masks.py", "_compiler/cpu/standalone.c", "native/device/table.h"):
        (copy / name).write_text((copy / name).read_text() + "\n")
        found.append(keys.source_hash(copy))
    (copy / "_api.py").rename(copy / "_apis.py")
    assert_all_differ([*found, keys.source_hash(copy)])


def test_the_key_follows_the_cuda_compiler_and_the_driver(tmp_path, monkeypatch):
    def installing(folder, release):
        (program := tmp_path / folder / "nvcc").parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho release {release},\n")
        program.chmod(0o755)
        os.utime(program, (0, 0))
        monkeypatch.setattr(keys, "find_compiler", lambda architecture: Nvcc(program))

    changes = [
        lambda: installing("a", "12.8"),
        lambda: installing("a", "12.9"),
        lambda: installing("b", "12.9"),
        lambda: (tmp_path / "b" / "nvcc").touch(),
        lambda: monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math"),
        lambda: monkeypatch.setattr(keys.driver, "installed_version", lambda: Version(99, 0)),
    ]
    gpu, cpu, found = job_of(architecture="sm_90"), job_of(), []
    before = key_of(cpu)
    for change in changes:
        change()
        found.append(key_of(gpu))
    assert_all_differ(found)
    assert key_of(cpu) == before


def test_what_a_users_hook_compiles_has_no_key():
    name = "tvm_callback_cuda_postproc"
    tvm_ffi.register_global_func(name, lambda source, target: source)
    try:
        assert key_of(job_of(architecture="sm_90")) is None
        assert key_of(job_of()) is not None
    finally:
        tvm_ffi.remove_global_func(name)


KEYS_OF_A_PROCESS = """
    import numpy as np, dlhub
    from dlhub._compiler import compile as route
    from dlhub._compiler.targets import CompileTarget
    from dlhub._kernels.kernel import core_of
    from support import kernels
    from support.models import dense

    kernel = dlhub.kernel(kernels.matmul(), strided=True)
    model = dense(*np.random.default_rng().random((2, 8, 8), "f"))
    kernel(x := np.ones((8, 8), "f"), x), model(x)
    gpu = CompileTarget("cuda").for_gpu("sm_90")
    codes = [route.compiled(core_of(k).program.job(gpu, "k")) for k in (kernel, model._kernel)]
    print(*route._held)
"""


def test_keys_are_the_same_in_every_process():
    path = os.pathsep.join(sys.path)
    found = [
        run_python(KEYS_OF_A_PROCESS, PYTHONPATH=path, PYTHONHASHSEED=seed).split() for seed in "12"
    ]
    assert found[0] == found[1]
    assert len(found[0]) == 4


def test_equal_kernels_are_compiled_once(generated):
    kernels = [dlhub.kernel(scaling(factor)) for factor in (2.0, 2.0, 3.0)]
    assert [kernel(X)[0] for kernel in kernels] == [2, 2, 3]
    assert len(generated) == 2
    second = kernels.pop(1)
    del kernels
    gc.collect()
    assert second(X)[0] == dlhub.kernel(scaling())(X)[0] == 2
    assert len(generated) == 2


def test_threads_compile_equal_kernels_once(generated):
    kernels = [dlhub.kernel(scaling()) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda kernel: kernel(X)[0], kernels)) == [2] * 4
    assert len(generated) == 1


def test_code_goes_with_the_last_program_that_runs_it(tmp_path):
    kernel, model = dlhub.kernel(scaling()), dense(np.eye(3, dtype="f"))
    kernel(X), model(X[None])
    dlhub.save(tmp_path / "both.so", {"kernel": kernel, "model": model}, target="native")
    gc.collect()
    assert len(route._held) == 2
    del kernel, model
    gc.collect()
    assert not route._held


def test_another_checkpoint_compiles_nothing(generated):
    x, checkpoints = np.eye(20, dtype="f"), np.random.default_rng(0).random((2, 20, 20), "f")
    models = [dense(weights) for weights in checkpoints]
    for model, weights in zip(models, checkpoints, strict=True):
        assert_allclose(model(x), np.tanh(weights), rtol=1e-5)
    assert generated == ["model"]


def test_another_checkpoint_compiles_nothing_on_the_vm(generated):
    def selecting(weight):
        module = torch.nn.Module()
        module.register_buffer("weight", weight)
        module.forward = lambda x: (x * module.weight)[x > 1]
        return dlhub.model(torch.export.export(module, (torch.ones(3),)))

    first, second = selecting(torch.tensor([1.0, 2, 3])), selecting(torch.tensor([4.0, 5, 6]))
    assert [model(X).tolist() for model in (first, second, first)] == [[4, 9], [10, 18], [4, 9]]
    assert generated == ["model"]


def test_what_a_models_code_holds_of_its_weights_is_in_its_key():
    models = [dlhub.model(exported(lambda _, x, n=n: x * n, torch.ones(3))) for n in (2, 3)]
    assert [model(X)[0] for model in models] == [2, 3]

    x, (a, b) = np.eye(20, dtype="f"), np.random.default_rng(0).random((2, 20, 20), "f") / 10
    layers = [torch.nn.Linear(20, 20, bias=False) for _ in range(2)]
    for layer, weights in zip(layers, (a, b), strict=True):
        layer.weight.data = torch.from_numpy(weights.T.copy())
    tied, untied = (
        dlhub.model(torch.export.export(torch.nn.Sequential(layers[0], last), (torch.eye(20),)))
        for last in layers
    )
    assert_allclose(tied(x), a @ a, rtol=1e-5)
    assert_allclose(untied(x), a @ b, rtol=1e-5)


@pytest.mark.parametrize(
    "target",
    [None, "cpu", "native", {"kind": "llvm"}, tvm.target.Target({"kind": "llvm", "mattr": []})],
    ids=str,
)
def test_a_generic_kernel_keeps_its_options_and_fingerprint_in_a_pickle(target):
    kernel = dlhub.kernel(lambda x: x + 1, target=target, align=16, strided=True, schedule=False)
    content = pickle.dumps(kernel)
    assert b"_compiler" not in content
    assert b"tvm" not in content
    ours, theirs = (core_of(k.specialize(X)).program for k in (kernel, pickle.loads(content)))
    assert (theirs.options, theirs.fingerprint) == (ours.options, ours.fingerprint)
