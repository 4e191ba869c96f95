"""What earlier releases saved and pickled. Add files for each new format, and never rebuild one.

The files named by a format hold the kernel `row_sums`. Those of commit 266e208 hold `square_sums`,
which sums each row's squares, with its gradient. The model, `net`, scales its columns by 1, 2 and
3. Format 1's pickles name private modules that are gone, so they test the migration.
"""

import io
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dlhub
from dlhub._libraries import manifest
from support.processes import run_python

RELEASED = Path(__file__).with_name("released")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=range(1, manifest.FORMAT + 1))
def version(request):
    return request.param


def unpickled(version, name):
    return pickle.loads((RELEASED / f"format{version}-{name}-x86_64.pickle").read_bytes())


def check_row_sums(kernel):
    assert str(kernel.signature) == "strided x: float32[n, m], out sums: float32[n]"
    assert kernel(X.T, copy=False).tolist() == [3, 5, 7]


def check_net(model):
    result = model(X)
    assert result["scaled"].tolist() == [[0, 2, 6], [3, 8, 15]]
    assert [item.tolist() for item in result["same"]] == [X.tolist()]
    with pytest.raises(dlhub.Error, match="64"):
        model(np.ones((65, 3), np.float32))


def check_square_sums(kernel):
    assert str(kernel.signature) == "x: float32[n, m], out sums: float32[n]"
    assert kernel(X).tolist() == [5, 50]
    x = torch.tensor(X, requires_grad=True)
    kernel(x).backward(torch.tensor([1.0, 10]))
    assert x.grad.tolist() == [[0, 2, 4], [60, 80, 100]]


def test_a_released_library_opens_whole(version):
    library = dlhub.load(RELEASED / f"format{version}-x86_64.so")
    assert sorted(library) == ["net", "row_sums"]
    check_row_sums(library.row_sums)
    check_net(library.net)


def test_a_released_pickle_of_a_kernel_keeps_its_options(version):
    kernel = unpickled(version, "kernel")
    check_row_sums(kernel)
    with pytest.raises(dlhub.ExchangeError, match="copy=False"):
        kernel(X.astype(">f4"))


def test_a_released_pickle_of_loaded_kernels_keeps_their_signatures(version):
    kernel, even = unpickled(version, "loaded-kernel")
    check_row_sums(kernel)
    assert even(X).tolist() == [3, 12]
    with pytest.raises(dlhub.ArgumentError, match="No whole h"):
        even(X.T)


def test_a_released_model_for_the_vm_runs():
    library = dlhub.load(RELEASED / "format2-vm-x86_64.so")
    assert library.positive(np.float32([1, -2, 3])).tolist() == [1, 3]


def test_a_released_pickle_of_a_model_runs(version):
    check_net(unpickled(version, "model"))


def test_a_released_pickle_of_a_plan_reads_the_same(version):
    plan = unpickled(version, "plan")
    assert [(step.name, step.bytes_copied) for step in plan.steps] == [("x['w']", 32)]
    assert plan == dlhub.explain({"w": np.arange(4.0)[::-1]}, "torch")


def test_a_library_of_266e208_opens_whole_and_trains():
    library = dlhub.load(RELEASED / "266e208-x86_64.so")
    assert sorted(library) == ["net", "square_sums"]
    check_square_sums(library.square_sums)
    check_net(library.net)


@pytest.mark.parametrize(
    ("name", "check"),
    [("kernel", check_square_sums), ("loaded-kernel", check_square_sums), ("model", check_net)],
)
def test_a_pickle_of_266e208_opens_whole_and_pickles_again(name, check):
    found = pickle.loads((RELEASED / f"266e208-{name}-x86_64.pickle").read_bytes())
    check(found)
    check(pickle.loads(pickle.dumps(found)))


def test_a_plan_of_266e208_reads_the_same():
    plan = pickle.loads((RELEASED / "266e208-plan.pickle").read_bytes())
    assert plan == dlhub.explain({"w": np.arange(4.0)[::-1]}, "torch")


def modules_named_by(content):
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(module)
            return super().find_class(module, name)

    Unpickler(io.BytesIO(content)).load()
    return {name for name in names if name.startswith("dlhub.")}


def test_the_other_things_that_format_2_pickled():
    things = unpickled(2, "others")
    check_square_sums(things["trainable"])
    check_row_sums(things["library"].row_sums)
    assert str(things["signature"]) == "x: T[*s, 2*n], eps: float32 = 0.5"
    assert things["bridge"](torch.zeros(2)).tolist() == [1, 1]
    assert things["torch_module"](torch.ones(2)).tolist() == [3, 4]
    apply, params, state = things["jax_function"]
    assert apply(params, state, jnp.ones(2))[0].tolist() == [5]


def test_a_released_pickle_of_a_generic_kernel_that_workers_share():
    assert unpickled(2, "shared-generic")(X, 2.0).tolist() == (X + 2).tolist()


def test_new_pickles_name_one_private_module():
    generic = unpickled(2, "generic")
    assert generic(X, 2.0).tolist() == (X + 2).tolist()
    for name in ("kernel", "loaded-kernel", "model", "plan", "others", "generic"):
        assert modules_named_by(pickle.dumps(unpickled(2, name))) == {"dlhub._pickles"}
    assert b"dlhub._k" not in pickle.dumps(generic)  # nor inside its function's own pickle


def test_a_pickle_of_format_1_opens_before_dlhub_is_imported():
    source = f"""
        import pickle, numpy as np
        kernel = pickle.load(open({str(RELEASED / "format1-kernel-x86_64.pickle")!r}, "rb"))
        print(kernel(np.ones((2, 3), "f")))
    """
    assert run_python(source).strip() == "[3. 3.]"


def test_a_foreign_function_that_266e208_pickled():
    x, y = dlhub.convert([X[0], X[1]], "tvm", copy=True)
    pickle.loads((RELEASED / "266e208-foreign-x86_64.pickle").read_bytes())(x, y)
    assert dlhub.convert(y, "numpy").tolist() == [0, 2, 4]
