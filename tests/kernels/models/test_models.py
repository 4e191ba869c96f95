"""torch.export programs and Relax modules."""

import collections
import dataclasses
import pickle
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import dlhub
from dlhub._compiler.models import progress
from dlhub._kernels.kernel import core_of
from support.processes import run_python

BATCH = torch.export.Dim("batch", max=16)
Scores = collections.namedtuple("Scores", ["best", "total"])


def exported(forward, *example, sizes=None, **weights):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, weight in weights.items():
        module.register_buffer(name, weight)
    return torch.export.export(module, example, dynamic_shapes=sizes)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)).eval()


@pytest.fixture(scope="module")
def model(network):
    return dlhub.model(
        torch.export.export(network, (torch.ones(2, 6),), dynamic_shapes=[{0: BATCH}])
    )


def check(model, network, rows=4):
    x = np.random.default_rng(rows).random((rows, 6), np.float32)
    np.testing.assert_allclose(model(x), network(torch.from_numpy(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "kind"),
    [(np.asarray, np.ndarray), (torch.from_numpy, torch.Tensor), (jnp.asarray, jax.Array)],
)
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_any_framework_layout_and_batch(model, network, make, kind, rows):
    x = np.random.default_rng(0).random((6, rows), np.float32).T
    result = model(make(x))
    assert isinstance(result, kind)
    np.testing.assert_allclose(result, network(torch.from_numpy(x)).detach(), atol=1e-5)


def test_options_and_description(model):
    x = np.ones((6, 2), np.float32).T
    assert isinstance(model(input=x, to="torch"), torch.Tensor)
    assert model.explain(x).copies
    with pytest.raises(dlhub.ExchangeError):
        model(x, copy=False)
    (batch, _), (result,) = model._parameters[0].shape, model._results
    assert result.shape == (batch, 3)
    assert repr(model) == f"<dlhub.Model model(input: float32[{batch}, 6]) -> float32[{batch}, 3]>"


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([np.ones((2, 5), "f")], {}, r"input must be float32\[\w+, 6\], got float32\[2, 5\]"),
        ([np.ones((17, 6), "f")], {}, "at most 16 elements along axis 0, got 17"),
        ([], {}, "input is missing"),
        ([1, 2], {}, "takes 1 arguments, got 2"),
        ([], {"inptu": 1}, "Did you mean 'input'"),
    ],
)
def test_wrong_arguments(model, args, named, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        model(*args, **named)


def test_results_survive_later_calls_on_any_thread(model, network):
    inputs = [np.full((8, 6), i, np.float32) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, inputs))
    expected = network(torch.from_numpy(np.stack(inputs))).detach()
    np.testing.assert_allclose(np.stack(results), expected, atol=1e-3)


def test_saving_beside_kernels_and_pickling(model, network, tmp_path):
    add = dlhub.model(exported(lambda self, x: x + 1, torch.ones(3)))
    dlhub.save(tmp_path / "all.so", {"net": model, "add": add})
    library = dlhub.load(tmp_path / "all.so")
    assert library.add(np.ones(3, "f")).tolist() == [2, 2, 2]
    for copy in (
        library.net,
        pickle.loads(pickle.dumps(model)),
        pickle.loads(pickle.dumps(library.net)),
    ):
        check(copy, network)
        assert copy._call_text == model._call_text
        with pytest.raises(dlhub.ArgumentError, match="at most 16"):
            copy(np.ones((17, 6), "f"))


def test_a_saved_model_needs_only_the_base_install(tmp_path):
    def forward(self, x):
        return (x @ self.weight).sort(0).values.cumsum(1)

    model = dlhub.model(exported(forward, torch.ones(2, 2), weight=-torch.eye(2)))
    dlhub.save(tmp_path / "net.so", {"net": model}, target="llvm")
    source = f"""
        import sys
        sys.modules["tvm"] = sys.modules["torch"] = None
        import dlhub, numpy as np
        print(dlhub.load({str(tmp_path / "net.so")!r}).net(np.float32([[1, 4], [3, 2]])).tolist())
        print("tvm_runtime" in open("/proc/self/maps").read())
    """
    assert run_python(source).splitlines() == ["[[-3.0, -7.0], [-1.0, -3.0]]", "False"]


def test_a_warm_call_is_native_and_runs_no_python_under_jit(model, monkeypatch):
    x, frames = np.ones((2, 6), np.float32), []
    expected, jitted = model(x), jax.jit(model)
    jitted(in_jax := jnp.asarray(x))
    monkeypatch.setattr(model._kernel, "_call_planned", lambda *_: pytest.fail("it was planned"))
    np.testing.assert_array_equal(model(x), expected)
    function = core_of(model._kernel).build_for(dlhub.Device("cpu")).function
    x, result = dlhub.convert([x, 0 * expected], "tvm", copy=True)
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    function(x, result)  # what XLA's thread calls
    sys.setprofile(None)
    assert frames == []
    np.testing.assert_array_equal(jitted(in_jax), expected)


def test_stock_tvm_runs_a_saved_model_that_needs_the_vm(tmp_path):
    model = dlhub.model(exported(lambda _, x: x[x > 0], torch.ones(3)))
    dlhub.save(tmp_path / "net.so", {"net": model}, target="llvm")
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "net.so")), tvm.cpu())
    x = tvm.runtime.tensor(np.float32([1, -2, 3]))
    assert machine["main"](x)[0].numpy().tolist() == [1, 3]


def test_a_cuda_model_is_saved_as_device_binaries(model, tmp_path):
    dlhub.save(tmp_path / "net.so", {"net": model}, target="cuda:sm_80")
    content = (tmp_path / "net.so").read_bytes()
    assert b"__global__" not in content
    assert b".target sm_80" in content
    with pytest.raises(dlhub.ExchangeError, match="runs on cuda, got arrays on cpu"):
        dlhub.load(tmp_path / "net.so").net(np.ones((2, 6), "f"))


@dataclasses.dataclass
class Summary:
    mean: torch.Tensor


def test_nested_inputs_and_outputs():
    torch.export.register_dataclass(Summary, serialized_type_name="Summary")

    def forward(self, pair, extra, scale):
        total = (pair[0] + pair[1]) * scale
        return {"scores": Scores(total[2], total), "rest": [Summary(extra["x"].mean()), None]}

    example = (torch.ones(3), torch.zeros(3)), {"x": torch.ones(2)}, 2
    model = dlhub.model(exported(forward, *example))
    x = np.arange(3, dtype=np.float32)
    for runnable in (model, pickle.loads(pickle.dumps(model))):
        result = runnable([x, x], scale=2, extra={"x": x[1:]})
        assert (result["scores"].best, result["scores"].total.tolist()) == (8, [0, 4, 8])
        assert result["rest"] == [Summary(1.5), None]
    for args, message in [
        (((x,), {"x": x}, 2), "pair must be a tuple or a list of 2, got tuple of 1"),
        (((x, x), {"y": x}, 2), r"extra must be a dict with the keys \['x'\]"),
        (((x, x), {"x": x}, 3), "scale must be 2, as when the model was exported"),
    ]:
        with pytest.raises(dlhub.ArgumentError, match=message):
            model(*args)


def test_results_never_alias_inputs_weights_or_each_other():
    def forward(self, x):
        y = x + 1
        return x, x.view(2, 2), self.weight, self.weight * 2, y, y

    model = dlhub.model(exported(forward, torch.ones(4), weight=torch.ones(4)))
    x = dlhub.convert(np.ones(4, np.float32), "tvm", copy=True)
    for _ in range(2):
        results = model(x, to="numpy")
        for result, value in zip(results, (1, 1, 1, 2, 2, 2), strict=True):
            assert (result == value).all()
            result[...] = -5


def test_misaligned_mapped_weights_are_bound_once(tmp_path):
    mapped = np.memmap(tmp_path / "weights", np.float32, "w+", shape=65)[1:]
    mapped[:] = 3
    program = exported(lambda self, x: x * self.w, torch.ones(64), w=torch.from_numpy(mapped))
    x = relax.Var("x", relax.TensorType([64], "float32"))
    weight = tvm.ir.GenericConst(dlhub.convert(mapped, "tvm", align=1), x.ty)
    function = relax.Function([x], relax.op.multiply(x, weight), x.ty)
    models = dlhub.model(program), dlhub.model(function)
    mapped[:] = 0
    for model in models:
        assert (model(np.ones(64, "f")) == 3).all()


def test_half_precision_and_sizes_that_tvm_loses_track_of():
    def forward(self, x):
        return torch.nn.functional.linear(x + self.positions[: x.shape[0]], self.weight, self.bias)

    shapes = {"positions": (16, 4), "weight": (2, 4), "bias": (2,)}
    weights = {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    program = exported(forward, torch.ones(2, 4).bfloat16(), sizes=[{0: BATCH}], **weights)
    x = torch.rand(5, 4).bfloat16()
    torch.testing.assert_close(dlhub.model(program)(x), program.module()(x))


def test_an_index_outside_a_table_is_refused():
    def forward(self, ids):
        return torch.nn.functional.embedding(ids, self.table)[-1]

    model = dlhub.model(exported(forward, torch.zeros(2, dtype=torch.long), table=torch.eye(3)))
    assert model(np.array([0, 2])).tolist() == [0, 0, 1]
    for bad in (3, -1, 10**9):
        with pytest.raises(dlhub.ArgumentError, match="an index must be from 0"):
            model(np.array([0, bad]))


@I.ir_module
class Tuples:
    @R.function
    def main(pair: R.Tuple(R.Tensor(("n",), "float32"), R.Tensor(("n",), "float32"))):
        total = R.add(pair[0], pair[1])
        return (total, (R.sum(total), pair[0]))


def test_a_relax_module_with_tuples():
    model, x = dlhub.model(Tuples), np.arange(3, dtype=np.float32)
    total, (scalar, first) = model((x, x))
    assert (total.tolist(), scalar, first.tolist()) == ([0, 2, 4], 6, [0, 1, 2])
    assert model((x[:0], x[:0]))[1][0] == 0


def test_a_relax_library_from_stock_tvm(tmp_path):
    tvm.compile(Tuples, "llvm").export_library(str(tmp_path / "stock.so"))
    library, x = dlhub.load(tmp_path / "stock.so"), torch.ones(3)
    assert list(library) == ["main"]
    assert library.main((x, x))[0].tolist() == [2, 2, 2]


def test_a_concatenation_of_250_inputs():
    params = [relax.Var(f"x{i}", relax.TensorType([i % 2 + 1], "float32")) for i in range(250)]
    parts = [torch.full([i % 2 + 1], float(i)) for i in range(250)]
    model = dlhub.model(relax.Function(params, relax.op.concat(params), relax.AnyType()))
    torch.testing.assert_close(model(*parts), torch.cat(parts))
    model = dlhub.model(exported(lambda self, parts: torch.cat(parts), parts))
    torch.testing.assert_close(model(parts), torch.cat(parts))


def test_what_cannot_be_a_model(network):
    def counting(self, x):
        self.calls += 1
        return x + self.calls

    with pytest.raises(dlhub.ArgumentError, match=r"got Sequential.*torch.export.export"):
        dlhub.model(network)
    with pytest.raises(dlhub.Error, match=r"Relax has no operator for aten.linalg_matrix_exp"):
        dlhub.model(exported(lambda self, x: x.matrix_exp(), torch.ones(2, 2)))
    with pytest.raises(dlhub.ArgumentError, match="also changes calls"):
        dlhub.model(exported(counting, torch.ones(2), calls=torch.zeros(2)))
    x = relax.Var("x", relax.TensorType(ndim=2, dtype="float32"))
    with pytest.raises(dlhub.Error, match=r"can't compile the operator relax.exp"):
        dlhub.model(relax.Function([x], relax.op.exp(x), x.ty))(np.ones((1, 1), "f"))


def test_only_a_long_compilation_shows_progress(monkeypatch, capsys):
    with progress.Progress("compiling"):
        pass
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    threads = threading.active_count()
    dlhub.model(Tuples)((np.ones(1, "f"),) * 2)
    assert "dlhub: compiling model for cpu: done" in capsys.readouterr().err
    assert threading.active_count() <= threads


def test_the_pretrained_example(capsys):
    example = Path(__file__).parents[3] / "examples" / "pretrained_model.py"
    runpy.run_path(str(example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines[1:4]] == ["numpy", "torch", "jax"]
    related, unrelated = (float(line.split()[0]) for line in lines[4:])
    assert related > unrelated + 0.2


def test_the_example_that_generates_text(capsys):
    example = Path(__file__).parents[3] / "examples" / "generate_text.py"
    runpy.run_path(str(example))["main"]("The cat sat on the")
    text, _, comparison = capsys.readouterr().out.splitlines()
    assert len(text.split()) > 10
    assert comparison == "torch generates the same"
