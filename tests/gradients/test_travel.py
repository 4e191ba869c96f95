"""A kernel and its gradient in libraries, pickles, exported programs and models."""

import functools
import gc
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gradients import catalogue
from gradients.catalogue import assert_same_derivatives, each, random
from numpy.testing import assert_allclose
from torch.testing import assert_close
from transforms import zoo
from tvm import te, topi

import dlhub
from support.comparison import exported
from support.kernels import script
from support.processes import run_python

WAVE = """
import dlhub
from tvm import te

@dlhub.kernel(signature="x: T[*s], rate: float32")
def wave(x, rate):
    return te.compute(x.shape, lambda *i: te.sin(x(*i) * rate))
"""
exec(WAVE, made := {})
wave = made["wave"]
X = random(2, 3, dtype=torch.float32)

scan = dlhub.kernel(
    script("""
@T.prim_func(s_tir=True)
def scan(rate: T.float32, y_handle: T.handle):
    n = T.int32()
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in range(1, n):
        y[i] = y[i] + rate * y[i - 1]
"""),
    outputs="y",
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("gradients") / "kernels.so"
    kernels = {
        "wave": wave.specialize(X, 1.0),
        "both": dlhub.kernel(lambda x: (x * x, topi.sqrt(x))).specialize(X[0]),
        "floor": dlhub.kernel(each(te.floor)).specialize(X[0]),
        "count": dlhub.kernel(lambda x: x + x).specialize(X[0].int()),
    }
    dlhub.save(path, kernels, target="native", gradients=True)
    return path


def test_a_library_holds_its_gradients(library):
    loaded, x = dlhub.load(library), torch.tensor([-1.0, 0], requires_grad=True)
    assert list(loaded) == ["wave", "both", "floor", "count"]
    inputs = X.clone().requires_grad_(), torch.tensor(0.5, requires_grad=True)
    assert_same_derivatives(loaded.wave, lambda x, rate: (x * rate).sin(), inputs, forward=False)
    assert torch.autograd.grad(loaded.both(x)[0].sum(), x)[0].tolist() == [-2, 0]
    assert jax.grad(lambda x: loaded.floor(x).sum())(jnp.ones(2)).tolist() == [0, 0]
    found = jax.jit(jax.vmap(jax.grad(lambda x: loaded.wave(x, 2.0).sum())))(jnp.zeros((2, 1, 1)))
    assert_allclose(found, 2)
    with pytest.raises(dlhub.ArgumentError, match="only its first-order gradient was saved"):
        torch.func.jacfwd(loaded.wave)(X, 1.0)


def test_libraries_pickles_and_programs_need_no_compiler(library, tmp_path):
    class Network(torch.nn.Module):
        def forward(self, x):
            return wave(x, 2.0) + 1

    torch.export.save(torch.export.export(Network(), (X,)), tmp_path / "network.pt2")
    pickles = [pickle.dumps(k) for k in (wave.specialize(X, 1.0), dlhub.load(library).wave)]
    (tmp_path / "pickles").write_bytes(pickle.dumps(pickles))
    source = f"""
        import pickle, sys, dlhub
        kernels = [dlhub.load({str(library)!r}).wave]
        import torch
        kernels.append(torch.export.load({str(tmp_path / "network.pt2")!r}).module())
        x = torch.zeros(2, 3, requires_grad=True)
        kernels.pop()(x).sum().backward()
        kernels += map(pickle.loads, pickle.load(open({str(tmp_path / "pickles")!r}, "rb")))
        for kernel in kernels:
            kernel(x, 10.0).sum().backward()
        print(x.grad.unique().tolist(), "tvm" in sys.modules)
    """
    assert run_python(source) == "[32.0] False"


def test_save_refuses_a_gradient_that_it_cannot_store(tmp_path):
    ruled = dlhub.kernel(zoo.product_function())
    ruled.defvjp(lambda inputs, outputs, grads: (None, None))
    tree = dlhub.kernel(
        script("""
@T.prim_func(s_tir=True)
def tree(y: T.Buffer((4,), "float32")):
    for i in range(1, 4):
        y[i] = y[i] + y[i // 2]
"""),
        outputs="y",
    )
    for kernel, message in [(tree, r"none can be derived from `y\[i\] = "), (ruled, "defvjp rule")]:
        with pytest.raises(dlhub.ArgumentError, match=f"{message}.*without gradients=True"):
            dlhub.save(tmp_path / "a.so", {"k": kernel}, gradients=True)
    assert not list(tmp_path.iterdir())
    assert pickle.loads(pickle.dumps(tree))(np.ones(4, "f4")).tolist() == [1, 2, 3, 3]
    assert pickle.loads(pickle.dumps(scan))(2.0, np.ones(3, "f4")).tolist() == [1, 3, 7]


def test_a_loaded_kernel_does_not_stand_in_for_its_source(tmp_path):
    kernel, x = dlhub.kernel(lambda x: x * x * x).specialize(X), X.clone().requires_grad_()
    dlhub.save(tmp_path / "a.so", {"k": kernel}, target="native")
    loaded = dlhub.load(tmp_path / "a.so").k
    for function in (loaded, kernel):
        y = torch.compile(lambda x, f=function: f(x), backend="aot_eager", fullgraph=True)(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * x * x)


def test_a_rule_that_is_defined_inside_a_function_pickles():
    kernel, factor = dlhub.kernel(zoo.product_function()), 3
    kernel.defvjp(lambda xy, _, grads: (factor * kernel(grads[0], xy[1]), None))
    x = torch.ones(2, requires_grad=True)
    pickle.loads(pickle.dumps(kernel))(x, 2 * x.detach()).sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.slow
def test_a_restart_finds_the_compiled_graphs_and_runs_a_saved_program(tmp_path):
    source = f"""{WAVE}
import os
os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(tmp_path)!r}
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or an empty cache makes it compile its probes
import torch
from torch._dynamo.utils import counters

class Network(torch.nn.Module):
    def forward(self, x):
        return wave(x, 2.0)

x, path = torch.zeros(3, requires_grad=True), {str(tmp_path / "network.pt2")!r}
if not os.path.exists(path):
    torch.export.save(torch.export.export(Network(), (x,)), path)
for function in (torch.export.load(path).module(), torch.compile(Network(), fullgraph=True)):
    function(x).sum().backward()
print(x.grad.tolist(), *(counters["inductor"][f"fxgraph_cache_{{n}}"] for n in ("hit", "miss")))
"""
    assert [run_python(source) for _ in range(2)] == ["[4.0, 4.0, 4.0] 0 2", "[4.0, 4.0, 4.0] 2 0"]


def scaled(factor, inputs, outputs, grads):
    return grads[0] * factor


class Scaling:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, inputs, outputs, grads):
        return grads[0] * self.factor


def holding(value, read):
    return lambda inputs, outputs, grads: read(value, grads[0])


def times(factor):
    return dlhub.kernel(lambda x: x * float(factor))


# Each gives a rule that multiplies by a factor, which it keeps in another way.
RULES = {
    "number": lambda k: holding(k, torch.mul),
    "tensor": lambda k: holding(torch.tensor(k), torch.mul),
    "ndarray": lambda k: holding(np.array([k]), lambda held, grad: grad * held.item()),
    "dict": lambda k: holding({"by": [k]}, lambda held, grad: grad * held["by"][0]),
    "function": lambda k: holding(lambda grad: grad * k, lambda held, grad: held(grad)),
    "generic kernel": lambda k: holding(times(k), lambda held, grad: held(grad)),
    "kernel": lambda k: holding(times(k).specialize(X), lambda held, grad: held(grad)),
    "bridge": lambda k: holding(dlhub.bridge(lambda x: x * k, "numpy"), lambda f, grad: f(grad)),
    "keyword": lambda k: lambda inputs, outputs, grads, *, by=k: grads[0] * by,
    "global": lambda k: eval("lambda inputs, outputs, grads: grads[0] * BY", {"BY": k}),
    "partial": lambda k: functools.partial(scaled, k),
    "object": Scaling,
    "method": lambda k: Scaling(k).__call__,
}


def sevenfold(rule):
    kernel = dlhub.kernel(lambda x: x * 7)
    if rule:
        kernel.defvjp(rule)
    return kernel


def saved_program(rule):
    """The program's kernel is gone, as in another process."""
    held, file = [sevenfold(rule)], io.BytesIO()
    torch.export.save(exported(lambda _, x: held[0](x), X), file)
    held.clear()
    return file


def gradient_of(file, rule):
    gc.collect()
    kernel, x = sevenfold(rule), X.clone().requires_grad_()
    file.seek(0)
    result = torch.export.load(file).module()(x)
    assert_close(result, X * 7)
    result.sum().backward()
    del kernel
    return x.grad.unique().tolist()


@pytest.mark.parametrize("kind", RULES)
def test_a_saved_program_differentiates_only_by_the_rule_that_it_had(kind):
    file = saved_program(RULES[kind](2))
    with pytest.raises(dlhub.ArgumentError, match=r"rule that it had.*got another"):
        gradient_of(file, RULES[kind](3))
    assert gradient_of(file, RULES[kind](2)) == [2]


def test_a_saved_program_neither_loses_a_rule_nor_gains_one():
    with pytest.raises(dlhub.ArgumentError, match=r"rule that it had.*got none"):
        gradient_of(saved_program(Scaling(4)), None)
    file = saved_program(None)
    with pytest.raises(dlhub.ArgumentError, match=r"rule that it had.*got another"):
        gradient_of(file, Scaling(5))
    assert gradient_of(file, None) == [7]


def test_a_saved_program_finds_its_rule_in_another_process(tmp_path):
    source = f"""{WAVE}
import os, torch
weights, backward = torch.tensor([1.0, 2, 3]), dlhub.kernel(lambda x: x + x)
wave.defvjp(lambda inputs, outputs, grads: (backward(grads[0]) * weights, None))

class Network(torch.nn.Module):
    def forward(self, x):
        return wave(x, 2.0)

x, path = torch.zeros(3, requires_grad=True), {str(tmp_path / "network.pt2")!r}
if not os.path.exists(path):
    torch.export.save(torch.export.export(Network(), (x,), strict=True), path)
torch.export.load(path).module()(x).sum().backward()
print(x.grad.tolist())
"""
    assert [run_python(source) for _ in range(2)] == ["[2.0, 4.0, 6.0]"] * 2


def test_a_model_takes_a_program_that_calls_kernels():
    norm, matmul = catalogue.kernel("rms norm"), catalogue.kernel("matmul")
    first_only, mixed = zoo.first_only(), zoo.mixed()
    head = dlhub.kernel(lambda x, n: te.compute((n,), lambda i: x[i, 0]), "x: T[m, k], n: int32")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.weight = (
                torch.nn.Parameter(random(*shape, dtype=torch.float32)) for shape in [(3,), (3, 4)]
            )

        def forward(self, x):
            y = matmul(norm(x + 1, self.gain), self.weight).relu()
            rest = wave(x.half(), 0.5), first_only(y[0]), *mixed(y[0], 2, y[1].int())
            return wave(y, 0.5), wave(y, y.sum()), scan(0.5, head(y, y.shape[0] - 1)), *rest

    network, rows = Network(), torch.export.Dim("rows", min=3)
    example, x = (random(count, 3, dtype=torch.float32) for count in (6, 5))
    model = dlhub.model(torch.export.export(network, (example,), dynamic_shapes=({0: rows},)))
    with torch.no_grad():
        assert_close(model(x), network(x), rtol=1e-3, atol=1e-3)


def test_a_model_refuses_a_kernel_that_has_no_source():
    class Network(torch.nn.Module):
        def forward(self, x):
            return zoo.stranger()(x, x)

    with pytest.raises(dlhub.Error, match=r"compiled already\. Make that kernel from its source"):
        dlhub.model(torch.export.export(Network(), (X[0],)))
