"""`convert`: its spellings, containers, limits and refusals."""

import collections
import ctypes
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi

import dlhub
from support import dlpack
from support.arrays import FRAMEWORKS, address, aligned, assert_same, filled, framework_of
from support.processes import run_python


@pytest.mark.parametrize(
    ("to", "framework"),
    [
        (" Torch ", "torch"),
        ("NumPy", "numpy"),
        (np, "numpy"),
        (torch, "torch"),
        (jax, "jax"),
        (jnp, "jax"),
        (tvm, "tvm"),
        (tvm_ffi, "tvm"),
        (torch.ones(1), "torch"),
        (jnp.ones(1), "jax"),
        (tvm.runtime.empty((1,)), "tvm"),
        (dlhub.view(torch.ones(1)), "torch"),
    ],
)
def test_ways_to_name_a_target(to, framework):
    assert framework_of(dlhub.convert(filled([1, 2]), to)) == framework


@pytest.mark.parametrize(
    "device", ["cpu", " CPU:0 ", dlhub.Device("cpu"), torch.device("cpu"), tvm.cpu()]
)
def test_ways_to_name_a_device(device):
    x = filled([1, 2])
    assert address(dlhub.convert(x, "torch", device=device)) == address(x)


def test_containers_keep_their_structure_and_other_leaves():
    Pair = collections.namedtuple("Pair", "left right")
    x, marker = filled([1, 2]), object()
    tree = {"z": [x, (x[::-1], None)], "a": Pair(np.float32(3), b"raw"), 3: ["s", 1.5, marker]}
    result = dlhub.convert(tree, "torch")
    assert list(result) == ["z", "a", 3]
    assert address(result["z"][0]) == address(x)
    assert result["z"][1][0].tolist() == [2, 1]
    assert result["z"][1][1] is None
    assert result["a"] == Pair(torch.tensor(3.0), b"raw")
    assert result[3] == ["s", 1.5, marker]
    assert tree["z"][0] is x


def test_a_dict_is_walked_in_its_own_order():
    tree = {"b": aligned(1), 2: aligned(1), "a": aligned(1)}
    assert [step.name for step in dlhub.explain(tree, "tvm").steps] == ["x['b']", "x[2]", "x['a']"]
    assert list(dlhub.convert(tree, "tvm")) == list(tree)


def test_a_refusal_names_the_leaf_and_consumes_no_capsule():
    capsule = np.ones(3).__dlpack__()
    with pytest.raises(dlhub.ExchangeError, match=r"x\['b'\]\[1\] must have a dtype"):
        dlhub.convert({"a": capsule, "b": [0, np.array(["text"])]}, "torch")
    assert dlhub.explain(capsule, "torch").copies is False
    assert dlhub.convert(capsule, "numpy").tolist() == [1, 1, 1]


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_a_capsule_is_accepted_once(target, versioned):
    x = filled([1, 2, 3])
    capsule = torch.from_numpy(x).__dlpack__(max_version=(1, 0) if versioned else None)
    assert_same(dlhub.convert(capsule, target), x)
    with pytest.raises(
        dlhub.ExchangeError, match=r"x must be an unused.*already used.*export a new"
    ):
        dlhub.convert(capsule, target)


def test_the_dlpack_target_gives_a_versioned_capsule_that_keeps_the_flag():
    x = np.broadcast_to(np.float32(1), (2, 3))
    exported = dlpack.managed(dlhub.convert(x, "dlpack"))
    assert (exported.major, exported.flags) == (1, dlpack.READ_ONLY)
    assert (exported.tensor.data, exported.tensor.strides[:2]) == (address(x), [0, 0])


@pytest.mark.parametrize("target", ["torch", "tvm"])
def test_read_only_memory_is_copied_or_stays_read_only(target, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(32, dtype=np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    copy = dlhub.convert(mapped, target)
    dlhub.convert(copy, "numpy")[0] = 9
    assert mapped[0] == 0

    shared = dlhub.convert(mapped, target, readonly=True)
    assert address(shared) == address(mapped)
    back = dlhub.convert(shared[2:] if target == "torch" else shared, "numpy")
    assert not back.flags.writeable
    with pytest.raises(ValueError, match="WRITEABLE"):
        back.flags.writeable = True


def test_a_read_only_loan_does_not_taint_a_writable_one():
    x = aligned(4)
    frozen = x.view()
    frozen.flags.writeable = False
    writable, loan = dlhub.convert(x, "torch"), dlhub.convert(frozen, "torch", readonly=True)
    assert (dlhub.view(writable).readonly, dlhub.view(loan).readonly) == (False, True)


@pytest.mark.parametrize("target", ["numpy", "torch", "jax", "tvm", "dlpack"])
def test_rank_64(target):
    x = filled(np.arange(8)).reshape(2, *[1] * 61, 2, 2).T
    assert_same(dlhub.convert(dlhub.convert(x, target), "numpy"), x)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = np.zeros(2**31 + 8, np.uint8)
    x[[0, -2, -1]] = 1, 2, 3
    assert dlhub.convert(x, "torch")[-2:].tolist() == [2, 3]
    copy = dlhub.convert(x[::-1], "torch")
    assert (copy.shape, copy[:3].tolist(), copy[-1]) == (x.shape, [3, 2, 0], 1)


def test_large_alignments():
    assert address(dlhub.convert(aligned(4, offset=4), "jax", align=1 << 16)) % (1 << 16) == 0


def test_an_impossible_copy_is_refused_at_once():
    with pytest.raises(dlhub.ExchangeError, match=r"x needs \d+ bytes, past the limit of 1 TiB"):
        dlhub.convert(np.broadcast_to(np.float32(0), (1 << 25, 1 << 25)), "tvm")


def test_a_container_that_holds_itself_is_refused():
    loop = [np.ones(1)]
    loop.append(loop)
    with pytest.raises(dlhub.ArgumentError, match="may nest 1000 containers"):
        dlhub.convert(loop, "torch")


@pytest.mark.parametrize(
    ("x", "to", "options", "message"),
    [
        (3.5, "torch", {}, "x must be an array.*got float.*np.asarray"),
        (None, "torch", {}, "x must be an array.*got None"),
        ("text", "torch", {}, "x must be an array.*got str"),
        (np.float32, "torch", {}, "x must be an array.*got type"),
        (aligned(1), "trch", {}, "to must be one of 'numpy'.*got 'trch'. Did you mean 'torch'"),
        (aligned(1), ctypes, {}, "to must be one of.*got 'ctypes'"),
        (aligned(1), 7, {}, "to must be a framework's name.*got int"),
        (aligned(1), "torch", {"device": "cdua"}, "unknown device 'cdua'. Did you mean 'cuda'"),
        (aligned(1), "torch", {"device": 1.5}, "a device must be a name.*got float"),
        (
            aligned(1),
            "numpy",
            {"device": "cuda"},
            "x can't go to cuda:0: numpy holds arrays on cpu",
        ),
        (aligned(1), "torch", {"align": 48}, "align must be a power of two.*got 48"),
        (aligned(1), "torch", {"align": 1 << 40}, "align must be a power of two from 1 to"),
        (aligned(1), "torch", {"copy": "no"}, "copy must be True, False or None, got str"),
        (aligned(1), "torch", {"readonly": "no"}, "readonly must be True or False"),
        (aligned(1), "torch", {"stream": "main"}, "stream must be.*got str"),
        (aligned(3)[::-1], "torch", {"copy": False}, r"strides are \(-1,\).*make it contiguous"),
    ],
)
def test_bad_input(x, to, options, message):
    with pytest.raises(dlhub.Error, match=message):
        dlhub.convert(x, to, **options)


def test_errors_are_of_the_standard_kinds_too():
    assert issubclass(dlhub.ExchangeError, BufferError)
    assert issubclass(dlhub.ArgumentError, TypeError)


def test_other_devices_are_described_and_shared_but_never_read():
    producer = dlpack.Producer(aligned(1), (2, 3), data=0x10000, device_type=10, device_id=1)
    assert repr(dlhub.view(producer)) == "float32[2, 3] dlpack rocm:1 contiguous"
    assert dlhub.convert(producer, "tvm").data_ptr() == 0x10000
    with pytest.raises(dlhub.ExchangeError, match="from rocm:1 to cpu"):
        dlhub.convert(producer, "numpy")


def test_frameworks_load_only_when_they_are_used():
    loaded = run_python("""
        import sys, numpy as np, dlhub
        dlhub.convert([dlhub.convert(np.ones(3)[::-1], "dlpack"), object()], "numpy")
        print(sorted({"torch", "jax", "cupy", "tvm", "tvm_ffi"} & set(sys.modules)))
        sys.modules["jax"] = None
        try:
            dlhub.convert(np.ones(3), "jax")
        except dlhub.Error as error:
            print(error)
    """).splitlines()
    assert loaded[0] == "[]"
    assert loaded[1].endswith("dlhub[jax]")


def test_the_public_names_are_the_designed_ones():
    submodules = {"adapters", "kernels", "xp"}  # each appears once it is imported
    public = {name for name in vars(dlhub) if not name.startswith("_")} - submodules
    assert public == set(dlhub.__all__)
    assert public == {
        *("convert", "view", "explain", "kernel", "save", "load", "model", "bridge"),
        *("jit", "torch_module", "jax_function", "profile", "get_num_threads", "set_num_threads"),
        *("View", "DType", "Device", "Plan", "Kernel", "Library", "Model"),
        *("Adapter", "register_adapter", "Error", "ExchangeError", "ArgumentError", "CopyWarning"),
    }


def test_a_framework_that_is_blocked_counts_as_absent():
    output = run_python(
        """
        import sys
        sys.modules["torch"] = sys.modules["jax"] = sys.modules["cupy"] = None
        import dataclasses, numpy as np, dlhub
        from support import kernels

        x = np.ones(2, "f")
        Held = dataclasses.make_dataclass("Held", ["x"])
        tensor = dlhub.convert(Held(x[::-1]), "tvm").x
        total = dlhub.kernel(kernels.add())(x, tensor)
        print(dlhub.bridge(np.negative, "numpy")(tensor).numpy(), total, dlhub.view(x).shape)
        try:
            dlhub.convert(x, "torch")
        except dlhub.Error as error:
            print(str(error).rpartition(" ")[2])
    """,
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    assert output.splitlines() == ["[-1. -1.] [2. 2.] (2,)", "dlhub[torch]"]
