"""Saving, loading and pickling dlhub's own kernels."""

import os
import pickle

import dask.array
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from distributed import Client, LocalCluster
from tvm import s_tir, te, topi
from tvm.script import tirx as T

import dlhub
from dlhub._kernels.kernel import core_of
from dlhub._libraries.elf import Elf
from support.processes import run_python

X = np.arange(6, dtype=np.float32).reshape(2, 3)
PTX = b".target sm_80"


def applying(operator):
    x = te.placeholder((te.var("n"), te.var("m")), name="x")
    return te.create_prim_func([x, operator(x)])


def adding(amount, **options):
    return dlhub.kernel(applying(lambda x: x + float(amount)), **options)


def parallel():
    schedule = s_tir.Schedule(applying(topi.negative))
    (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
    schedule.parallel(schedule.get_loops(block)[0])
    return dlhub.kernel(schedule.mod)


@T.prim_func(s_tir=True)
def scale(x: T.handle, factor: T.float32):
    n = T.int64()
    A = T.match_buffer(x, (n,), "float32")
    for i in range(n):
        A[i] = A[i] * factor


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "kernels.so"
    kernels = {
        "items": adding(1),
        "main": dlhub.kernel(applying(lambda x: topi.sum(x, 1)), strided=True),
        "scale": dlhub.kernel(scale, "inout x: f32[n], factor: f32 = 2.0", outputs="x"),
    }
    dlhub.save(path, kernels)
    return path


def test_kernels_keep_their_signatures_and_needs(path):
    library = dlhub.load(path, copy=False)
    assert library.items(torch.from_numpy(X)).tolist() == (X + 1).tolist()
    assert library["main"](X.T).tolist() == [3, 5, 7]
    assert library.main(X[:, :0]).tolist() == [0, 0]
    assert library.scale(np.ones(3, np.float32)[1:]).tolist() == [2, 2]
    with pytest.raises(dlhub.ArgumentError, match="items: x must be float32"):
        library.items(X.astype(np.float64))


def test_a_library_lists_its_kernels(path):
    library = dlhub.load(path)
    assert list(library) == [name for name in dir(library) if not name.startswith("_")]
    assert (len(library), "scale" in library, hasattr(library, "other")) == (3, True, False)
    assert "\n  scale(inout x: float32[n], factor: float32 = 2.0)" in repr(library)
    for look_up in (lambda: library.scael, lambda: library["scael"]):
        with pytest.raises(dlhub.Error, match=r"no kernel 'scael'. Did you mean 'scale'"):
            look_up()


def test_stock_tvm_opens_it(path):
    result = np.zeros_like(X)
    tvm.runtime.load_module(str(path))["items"](X, result)
    np.testing.assert_array_equal(result, X + 1)
    tvm_ffi.load_module(path).main(X, result[0, :2])
    assert result[0, :2].tolist() == [3, 12]


def test_saving_one_path_twice_gives_the_new_code(tmp_path):
    libraries = []
    for amount in (1, 2):
        dlhub.save(tmp_path / "k.so", {"add": adding(amount)})
        libraries.append(dlhub.load(tmp_path / "k.so"))
    (tmp_path / "k.so").write_bytes(b"")
    assert [library.add(X)[0, 0] for library in libraries] == [1, 2]


def test_the_default_target_needs_no_extensions(path, tmp_path):
    dlhub.save(tmp_path / "native.so", {"add": adding(1)}, target="native")
    manifests = [
        bytes(Elf("", p.read_bytes()).data("dlhub_manifest"))
        for p in (path, tmp_path / "native.so")
    ]
    assert [b'"extensions": []' in manifest for manifest in manifests] == [True, False]


def test_loading_needs_no_compiler_and_a_runtime_only_where_it_is_used(path, tmp_path):
    dlhub.save(tmp_path / "parallel.so", {"negate": parallel()})
    tvm.compile(applying(lambda x: topi.sum(x, 1, True) * x)).export_library(tmp_path / "pooled.so")
    (tmp_path / "pickled").write_bytes(pickle.dumps(adding(5)))
    output = run_python(
        """
        import os, pickle, sys
        sys.modules["torch"] = sys.modules["tvm"] = None  # as on the base install
        import numpy as np, dlhub
        x, folder = np.ones((1, 1), "f"), os.environ["FOLDER"]
        print(dlhub.load(os.environ["PLAIN"]).items(x))
        print(pickle.load(open(folder + "/pickled", "rb"))(x))
        print(dlhub.load(folder + "/parallel.so").negate(x))
        try:
            dlhub.load(folder + "/pooled.so")
        except dlhub.Error as error:
            print("dlhub[tvm]" in str(error))
        del sys.modules["tvm"]
        dlhub.load(folder + "/pooled.so").main(x * 3, x)
        print(x, "tvm" in sys.modules)
        print("libtvm_compiler" in open("/proc/self/maps").read())
        """,
        PLAIN=str(path),
        FOLDER=str(tmp_path),
    )
    assert output.splitlines() == ["[[2.]]", "[[6.]]", "[[-1.]]", "True", "[[9.]] False", "False"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "an empty file"),
        (lambda content: b"print('hello')", "another kind of file"),
        (lambda content: content[:20], "truncated"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:18] + b"\xf3\0" + content[20:], "got a library for riscv64"),
        (lambda content: content[:16] + b"\1\0" + content[18:], "an object file"),
    ],
)
def test_a_damaged_file_is_refused(path, tmp_path, damage, message):
    (tmp_path / "bad.so").write_bytes(damage(path.read_bytes()))
    with pytest.raises(dlhub.Error, match=message):
        dlhub.load(tmp_path / "bad.so")


def test_a_wrong_path_is_refused(path):
    for wrong, message in [
        (path.with_name("kernel.so"), "No such file.*Did you mean 'kernels.so'"),
        (path.parent, "got a folder"),
        (3, "path must name a file, got int"),
    ]:
        with pytest.raises(dlhub.Error, match=message):
            dlhub.load(wrong)
    with pytest.raises(dlhub.Error, match="folder that exists"):
        dlhub.save(path / "inner.so", {"add": adding(1)})


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    before, add = path.read_bytes(), adding(1)
    for kernels, target, message in [
        ({}, None, "got an empty one"),
        ({'a"; int b': add}, None, "a name must be"),
        ({"a": scale}, None, "must be a Kernel or a Model"),
        ({"a": dlhub.load(path).items}, None, "compiled already"),
        ({"a": add}, "abacus", "unknown target"),
        ({"a": adding(1, target="cpu")}, "cuda:sm_80", "a runs on cpu"),
        ({"a": add, "b": dlhub.kernel(scale)}, "cuda:sm_10", "no CUDA compiler here can target"),
    ]:
        with pytest.raises(dlhub.Error, match=message):
            dlhub.save(path, kernels, target=target)
    monkeypatch.setenv("CC", "false")
    with pytest.raises(dlhub.Error, match="could not build the library"):
        dlhub.save(path, {"a": add})
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_cuda_kernels_are_device_binaries_that_need_no_runtime(tmp_path):
    targets = ["cpu", "cuda:sm_80"]
    dlhub.save(tmp_path / "both.so", {"main": adding(1), "two": adding(2)}, target=targets)
    content = (tmp_path / "both.so").read_bytes()
    assert PTX in content
    symbols = Elf("", content).symbols.keys() - {"__TVMBackendParallelLaunch"}  # dlhub fills it
    assert not any("TVMBackend" in name or "library_bin" in name for name in symbols)
    library = dlhub.load(tmp_path / "both.so")
    assert core_of(library.two).program.devices == {"cpu", "cuda"}
    assert (library.main(X)[0, 0], library.two(X)[0, 0]) == (1, 2)


def test_a_cuda_kernel_with_scratch_memory_is_a_device_binary_too(tmp_path):
    centre = dlhub.kernel(
        applying(lambda x: topi.transpose(topi.sum(x, 1, True) * x + topi.sum(x)))
    )
    dlhub.save(tmp_path / "pooled.so", {"centre": centre}, target="cuda:sm_80")
    content = (tmp_path / "pooled.so").read_bytes()
    assert PTX in content
    assert b"__global__" not in content
    assert list(dlhub.load(tmp_path / "pooled.so")) == ["centre"]


def test_pickles_are_stable_and_share_their_code(path):
    for kernel in (adding(1), dlhub.load(path).items):
        data = pickle.dumps(kernel)
        first, second = pickle.loads(data), pickle.loads(data)
        assert pickle.dumps(kernel) == data
        assert core_of(first).program.archives["cpu"] is core_of(second).program.archives["cpu"]
        assert first.signature == kernel.signature
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(first))(X), X + 1)
    assert pickle.loads(pickle.dumps(dlhub.load(path))).scale(X[0].copy()).tolist() == [0, 2, 4]


def test_dask_workers_run_a_kernel():
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    blocks = dask.array.from_array(x, chunks=(2, 4)).map_blocks(adding(3), dtype=np.float32)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster) as client:
        np.testing.assert_array_equal(blocks.compute(), x + 3)
        assert not any(client.run(lambda: "tvm" in __import__("sys").modules).values())
