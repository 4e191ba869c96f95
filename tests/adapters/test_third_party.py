"""Frameworks that join through `register_adapter` or an entry point."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch

import dlhub
from support import kernels
from support.arrays import address, aligned, filled
from support.processes import run_python

TESTS = Path(__file__).parents[1]


class Box:
    """A framework whose arrays offer no protocol of their own."""

    def __init__(self, array):
        self.array = array


class BoxAdapter(dlhub.Adapter):
    name = "Box"

    def owns(self, cls):
        return issubclass(cls, Box)

    def view(self, array, stream):
        return dlhub.view(array.array)

    def wrap(self, view):
        return Box(dlhub.convert(view, "numpy", readonly=True))


@pytest.fixture
def boxes():
    dlhub.register_adapter(BoxAdapter)


def test_a_registered_framework_is_a_source_and_a_target(boxes):
    x = torch.arange(3.0)
    box = dlhub.convert(x, " box ")
    assert address(box.array) == address(dlhub.convert(box, "torch")) == address(x)
    assert isinstance(dlhub.convert([x], box)[0], Box)
    assert dlhub.view(box).framework == "Box"


def test_the_defaults_are_safe(boxes):
    assert dlhub.convert(aligned((2, 3)).T, "box").array.flags.c_contiguous
    assert dlhub.convert(aligned(3, offset=1), "box").array.flags.aligned
    immutable = jnp.ones(3)
    assert address(dlhub.convert(immutable, "box").array) != address(immutable)
    assert address(dlhub.convert(immutable, "box", readonly=True).array) == address(immutable)
    with pytest.raises(dlhub.ExchangeError, match="dtype that Box has, got bfloat16"):
        dlhub.convert(aligned(3, "bfloat16"), "box")


def test_kernels_and_bridges_take_and_return_its_arrays(boxes):
    add, box = dlhub.kernel(kernels.add()), Box(filled([1, 2]))
    assert add(filled([1, 1]), box).array.tolist() == [2, 3]
    assert add(box, box, out=box) is box
    assert dlhub.bridge(torch.neg, "torch")(box).array.tolist() == [-2, -4]


def test_registering_a_name_again_replaces_the_adapter(boxes):
    class Strided(BoxAdapter):
        layout = "any"

    x = aligned((2, 3)).T
    assert dlhub.explain(x, "box").copies
    dlhub.register_adapter(Strided())
    assert not dlhub.explain(x, "box").copies


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"name": None}, "that has a name"),
        ({"name": "Torch"}, "'torch' is built in"),
        ({"layout": "rows"}, "layout must be 'any', 'forward' or 'contiguous', got 'rows'"),
        ({"alignment": 3}, "power of two"),
        ({"devices": "cpu"}, "devices must be"),
        ({"devices": ()}, "devices must be"),
    ],
)
def test_a_bad_adapter_is_refused(attributes, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.register_adapter(type("Bad", (BoxAdapter,), attributes))


@pytest.mark.slow
def test_the_example_package_is_found_through_its_entry_point(tmp_path):
    source = shutil.copytree(TESTS.parent / "examples" / "pyarrow_adapter", tmp_path / "source")
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", *install, "--target", tmp_path / "site", source], check=True
    )
    output = run_python(
        """
        import sys
        import numpy as np, pyarrow, dlhub
        from support import kernels

        assert "dlhub_pyarrow" not in sys.modules
        x = np.arange(6, dtype="f").reshape(2, 3)
        print(dlhub.view(pyarrow.Tensor.from_numpy(x)))

        shared, copied = dlhub.convert([x.T, x[::-1]], pyarrow)
        x[0, 0] = 9
        print(shared.to_numpy()[0], copied.to_numpy()[1])
        print(dlhub.convert(np.broadcast_to(x, (2, 2, 3)), "pyarrow").is_mutable)

        total = dlhub.kernel(kernels.add())(x[0], dlhub.convert(x[1], "pyarrow"))
        print(type(total).__name__, total.to_numpy())
        try:
            dlhub.convert(x > 0, "pyarrow")
        except dlhub.ExchangeError as error:
            print(str(error).partition(".")[0])
        """,
        PYTHONPATH=f"{tmp_path / 'site'}:{TESTS}",
    )
    assert output.splitlines() == [
        "float32[2, 3] pyarrow cpu contiguous",
        "[9. 3.] [0. 1. 2.]",
        "False",
        "Tensor [12.  5.  7.]",
        "x must have a dtype that pyarrow has, got bool",
    ]


@pytest.mark.parametrize("protocol", ["adapter", "__dlpack__", "table"])
def test_its_arrays_take_the_native_route_and_it_is_told_of_writes(protocol, monkeypatch):
    class Plain(Box):
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    class Tabled(torch.Tensor):
        pass

    cls = {"adapter": Box, "__dlpack__": Plain, "table": Tabled}[protocol]
    make = (lambda x: torch.from_numpy(x).as_subclass(Tabled)) if cls is Tabled else cls
    written = []

    class Minding(dlhub.Adapter):
        name = "box"
        view = BoxAdapter.view if cls is Box else dlhub.Adapter.view

        def owns(self, other):
            return other is cls

        def wrap(self, view):
            return make(dlhub.convert(view, "numpy", readonly=True))

        def mark_written(self, array):
            written.append(dlhub.view(array).data_ptr)

    dlhub.register_adapter(Minding)
    add, memory = dlhub.kernel(kernels.add()), filled([0, 0])
    x, out = make(filled([1, 2])), make(memory)

    def write():
        assert type(add(x, x)) is cls
        assert add(x, x, out=out) is out
        assert memory.tolist() == [2, 4]
        assert dlhub.convert(x, "box", out=out) is out
        assert memory.tolist() == [1, 2]

    write()
    add(x, x, out=dlhub.view(out))
    monkeypatch.setattr(dlhub.Kernel, "_call_planned", None)
    monkeypatch.setattr(dlhub.convert, "__wrapped__", None)
    write()
    assert written == [memory.ctypes.data] * 5
