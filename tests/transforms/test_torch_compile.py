"""Kernels under torch.compile and torch.export."""

import gc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from transforms import zoo

import dlhub
from support import kernels


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def leaf(*shape, seed=0):
    return torch.tensor(zoo.values(*shape, seed=seed), requires_grad=True)


def traced(function, **options):
    """All of torch.compile but code generation, which takes long."""
    return torch.compile(function, backend="aot_eager", **{"fullgraph": True} | options)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def test_inductor_compiles_once_for_every_size():
    matmul, backend = zoo.matmul(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        lambda a, b: matmul(a, b.T), backend=backend, fullgraph=True, dynamic=True
    )
    for m, k, n in [(3, 4, 5), (8, 2, 6)]:
        a, b = leaf(m, k), leaf(n, k, seed=1)
        ours, theirs = compiled(a, b), a @ b.T
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(c.sin().sum(), (a, b)) for c in (ours, theirs)))
    assert backend.frame_count == 1


def test_inductor_updates_in_place():
    axpy, x, y = zoo.axpy(), torch.ones(4), torch.arange(8.0)
    torch.compile(lambda x, y: axpy(2.0, x, y[4:]), fullgraph=True)(x, y)
    assert y.tolist() == [0, 1, 2, 3, 6, 7, 8, 9]


def test_the_kernel_itself_can_be_compiled():
    x = leaf(4)
    traced(zoo.product())(x, x).sum().backward()
    assert_close(x.grad, 2 * x)


def test_scalars_integers_and_several_outputs():
    mixed, k = zoo.mixed(), torch.arange(4, dtype=torch.int32)
    compiled = traced(lambda x, scale: mixed(x, k=k, scale=scale), dynamic=True)
    for scale in (2.0, 3.0):
        x = leaf(4)
        y, sign = compiled(x, scale)
        y.sum().backward()
        assert_close((y, sign, x.grad), (scale * x * k, (x > 0).int(), scale * k))


def test_a_numpy_scalar_is_a_scalar():
    axpy, y = zoo.axpy(), torch.zeros(2)
    traced(lambda alpha, y: axpy(alpha, y + 1, y), fullgraph=False)(np.float32(2), y)
    assert y.tolist() == [2, 2]


def test_a_size_argument_stays_symbolic():
    head, backend = zoo.head(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: head(x, len(x) - 2), backend=backend, fullgraph=True, dynamic=True
    )
    for n in (6, 9):
        x = leaf(n)
        assert_close(y := compiled(x), x[:-2])
        y.sum().backward()
        assert x.grad.tolist() == [1] * (n - 2) + [0, 0]
    assert backend.frame_count == 1


def test_a_given_output_keeps_what_the_kernel_leaves_alone():
    first_only, given = zoo.first_only(), torch.full((3,), 7.0)
    result = traced(lambda x, y: first_only(x, out=y))(torch.ones(3), given)
    assert given.tolist() == result.tolist() == [1, 7, 7]
    assert traced(first_only)(torch.ones(3)).tolist() == [1, 0, 0]


def test_an_update_that_outputs_names_is_differentiated():
    scale, x, y = zoo.scale_in_place(), leaf(4), leaf(4, seed=1)
    ours, theirs = traced(lambda x, y: scale(x, y.clone()))(x, y), y * x.flip(0)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(z.sin().sum(), (x, y)) for z in (ours, theirs)))


def test_torch_func_inside_a_graph():
    product, xs = zoo.product(), torch.tensor(zoo.values(2, 4))
    per_example = torch.vmap(torch.func.grad(lambda x: product(x, x).sum()))
    assert_close(traced(per_example)(xs), 2 * xs)


def test_without_a_rule_only_backward_raises():
    x = leaf(4)
    z = traced(zoo.compiled_add())(x, x)
    assert_close(z, 2 * x)
    with pytest.raises(dlhub.Error, match="defvjp"):
        z.sum().backward()


def test_a_new_kernel_or_rule_is_compiled_anew():
    compiled, x = traced(lambda kernel, x: kernel(x, x)), leaf(4)
    kernel = dlhub.kernel(zoo.add())
    for factor in (1.0, 5.0):
        kernel.defvjp(lambda inputs, outputs, grads, factor=factor: (grads[0] * factor, None))
        assert_close(torch.autograd.grad(compiled(kernel, x).sum(), x)[0], torch.full((4,), factor))
    same_name = dlhub.kernel(zoo.product_function().with_attr("global_symbol", "add"))
    assert_close(compiled(same_name, x), x * x)


def test_a_mismatch_is_named_while_tracing():
    with pytest.raises(Exception, match=r"y must be float32\[n=4\], got float32\[3\]"):
        traced(zoo.add())(torch.ones(4), torch.ones(3))


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_call_that_no_graph_can_hold_runs_between_graphs():
    unsigned, add = dlhub.kernel(kernels.compiled(kernels.add())), zoo.add()
    in_jax, in_numpy = jnp.ones(4), np.ones(4, np.float32)

    def function(x):
        z = torch.zeros(4)
        unsigned(x, x, z)
        return add(z, in_jax) + 1, add(z, in_numpy), add(z, z, to="numpy"), add(in_numpy, in_numpy)

    results = traced(function, fullgraph=False)(torch.ones(4))
    assert [type(each) for each in results] == [torch.Tensor] * 2 + [np.ndarray] * 2
    assert [each[0] for each in results] == [4, 3, 4, 2]
    torch.compiler.reset()
    with pytest.raises(Exception, match="signature"):
        traced(function)(torch.ones(4))


def test_conversions_run_between_graphs_and_their_plans_are_not_compiled():
    def function(x):
        shared = dlhub.convert([x * 2], "numpy")[0]
        flipped = dlhub.convert(shared[::-1], "torch")
        return flipped + dlhub.view(x).shape[0] + dlhub.explain(x, "numpy").bytes_copied

    assert traced(function, fullgraph=False)(torch.arange(3.0)).tolist() == [7, 5, 3]
    seen = {Path(code().co_filename) for code in input_codes.seen if code()}
    ours = {path.name for path in seen if path.is_relative_to(Path(dlhub.__file__).parent)}
    assert ours == {"convert.py", "reading.py", "_tracing.py"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_differentiates(strict):
    n = torch.export.Dim("n")
    program = torch.export.export(
        Calls(zoo.product()),
        (torch.ones(4), torch.ones(4)),
        dynamic_shapes=({0: n}, {0: n}),
        strict=strict,
    )
    for module in (program.module(), program.run_decompositions().module()):
        x, y = leaf(6), leaf(6, seed=1)
        assert_close(z := module(x, y), x * y)
        z.sum().backward()
        assert_close(x.grad, y)


def test_exporting_a_kernel_with_no_signature_says_to_add_one():
    unsigned = zoo.in_numpy(np.add, outputs=())
    with pytest.raises(dlhub.ArgumentError, match=r"no signature.*Add one"):
        torch.export.export(Calls(unsigned), (torch.ones(4), torch.ones(4)))


def test_a_graph_whose_kernel_is_gone_says_so():
    holder, x = [dlhub.kernel(lambda x, y: x - 17 * y)], torch.ones(4)
    module = torch.export.export(Calls(lambda x, y: holder[0](x, y)), (x, x + 1)).module()
    holder.clear()
    gc.collect()
    with pytest.raises(dlhub.Error, match=r"kernel .*lambda.*, which was deleted"):
        module(x, x)


def test_the_operators_pass_opcheck():
    def site_of(function):
        graph = torch.export.export(Calls(function), (torch.ones(4), torch.ones(4))).graph
        node = next(node for node in graph.nodes if str(node.target).startswith("dlhub."))
        return node.target, node.args[0]

    operator, site = site_of(zoo.product())
    torch.library.opcheck(operator, (site, [], [leaf(4), leaf(4, seed=1)]))
    operator, site = site_of(lambda x, y: zoo.axpy()(2.0, x, y))
    torch.library.opcheck(operator, (site, [], [torch.ones(4), torch.ones(4)]))
