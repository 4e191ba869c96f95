"""What a model does with its weights beforehand: they are packed, and stored once."""

import pickle

import pytest
import torch
import tvm
from torch import nn

import dlhub
from dlhub._compiler import compile as route
from dlhub._compiler.cpu.schedule import program as cpu
from dlhub._compiler.tir.nodes import find

BATCH = torch.export.Dim("batch")


@pytest.fixture
def kernels(monkeypatch):
    """The kernels of each model that is compiled, by their names."""
    found, generate = {}, route._generate

    def noting(job, lowered):
        if job.is_model:
            found.update({v.name_hint: f for v, f in lowered.kernels.functions_items()})
        return generate(job, lowered)

    monkeypatch.setattr(route, "_generate", noting)
    return found


def shapes(kernels):
    parameters = [each for kernel in kernels.values() for each in kernel.params]
    return [[str(size).removeprefix("T.int64") for size in p.ty.shape] for p in parameters]


def has_panels(kernels):
    return any(len(shape) > 2 and shape[-1].strip("()") == "16" for shape in shapes(kernels))


def whole_numbers(module):
    """Its sums are then exact in any order."""
    torch.manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        weight.copy_(torch.randint(-1, 2, weight.shape))
    return module.eval()


@pytest.mark.parametrize(
    ("columns", "dtype", "schedule"),
    [
        (5, torch.float32, True),
        (70, torch.float32, False),
        (70, torch.float32, True),
        (33, torch.float64, True),
        (33, torch.float16, True),
        (33, torch.bfloat16, True),
    ],
    ids=str,
)
def test_a_linear_layer_is_packed_unless_it_runs_as_written(columns, dtype, schedule, kernels):
    layer = whole_numbers(nn.Linear(20, columns).to(dtype))
    example = torch.ones(2, 20, dtype=dtype)
    program = torch.export.export(layer, (example,), dynamic_shapes=[{0: BATCH}])
    model = dlhub.model(program, schedule=schedule)
    for rows in (0, 1, 7, 250):
        x = torch.randint(-2, 3, (rows, 20)).to(dtype)
        assert torch.equal(model(x), layer(x))
    assert has_panels(kernels) == schedule


def test_a_packed_layer_fills_the_registers_of_avx512(kernels):
    layer, x = nn.Linear(20, 128, bias=False), torch.ones(12, 20)
    dlhub.model(torch.export.export(layer, (x,)))(x)
    (kernel,) = kernels.values()
    nest = cpu.scheduled(kernel, tvm.target.Target({"kind": "llvm", "mcpu": "x86-64-v4"})).body
    buffers = [node.buffer for node in find(nest, tvm.tirx.AllocBuffer)]
    tiles = [list(map(int, each.ty.shape)) for each in buffers if each.name == "totals"]
    assert tiles == [[6, 4, 16]]


@pytest.mark.parametrize(("width", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_batch_norm_and_relu_are_part_of_the_convolution(width, stride, kernels):
    block = nn.Sequential(
        nn.Conv2d(6, 20, width, stride, width // 2), nn.BatchNorm2d(20), nn.ReLU()
    )
    block, x = whole_numbers(block), torch.randn(1, 6, 7, 7)
    block[1].running_mean.normal_()
    torch.testing.assert_close(dlhub.model(torch.export.export(block, (x,)))(x), block(x))
    assert len(kernels) == 1


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5003, 64), nn.Linear(64, 5003, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def test_a_tied_weight_is_stored_once(tmp_path):
    tied, ids = whole_numbers(Tied()), torch.tensor([0, 15, 16, 5002, 77, 4999])
    model = dlhub.model(torch.export.export(tied, (ids,)))
    dlhub.save(tmp_path / "tied.so", {"tied": model})
    pickled, weight = pickle.dumps(model), tied.table.weight.nbytes
    assert weight < (tmp_path / "tied.so").stat().st_size < 1.5 * weight
    assert weight < len(pickled) < 1.5 * weight
    for each in (model, dlhub.load(tmp_path / "tied.so").tied, pickle.loads(pickled)):
        assert torch.equal(each(ids), tied(ids))
    with pytest.raises(dlhub.Error, match="index"):
        model(ids + 1)  # its last panel has room for this row
