"""A program without visible updates is decomposed one distinct call at a time."""

import pytest
import torch
from torch.testing import assert_close

import dlhub
from dlhub.adapters._torch._export import _call_by_call
from dlhub.adapters._torch._export._decompositions import decomposed
from support.comparison import exported

X = torch.arange(-3.0, 3).view(2, 3)


def is_taken(program):
    return decomposed(program)[0] is program


def updating_its_own(_, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        y = x.softmax(-1)
    return (x * 2).add_(y).relu_()


def updating_what_a_view_shows(_, x):
    y = x * 2
    y[0].relu_()
    return y


def updating_after_a_view(_, x):
    y = x * 2
    return y.t(), y.relu_()


def updating_in_a_narrower_type(_, x):
    return x.half().mul_(x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (updating_its_own, True),
        (lambda _, x: (x.sin() - x.sin().t().t(), x.exp().sub(x.cos()), x.sub(x)), True),
        (updating_what_a_view_shows, False),
        (updating_after_a_view, False),
        (updating_in_a_narrower_type, False),
    ],
)
def test_only_an_update_that_nothing_else_sees_is_taken(function, expected):
    program = exported(function, X)
    assert is_taken(program) == expected
    assert_close(dlhub.model(program)(X), function(None, X))


def test_equal_layers_are_decomposed_once(monkeypatch):
    calls, piece = [], _call_by_call._Recorder.piece
    monkeypatch.setattr(_call_by_call._Recorder, "piece", lambda *x: calls.append(x) or piece(*x))
    layers = [each for _ in range(4) for each in (torch.nn.Linear(3, 3), torch.nn.LayerNorm(3))]
    assert is_taken(torch.export.export(torch.nn.Sequential(*layers), (X,)))
    assert len(calls) <= 3  # the first layer's input needs no gradient


def test_a_graph_that_was_edited_after_its_export_has_its_types_found_again():
    program = exported(lambda _, x: x.sum(0).exp(), X)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList)
    node.args = (node.args[0], [1])
    assert_close(dlhub.model(program)(X), X.sum(1).exp())


def test_it_needs_private_interfaces(monkeypatch):
    monkeypatch.setenv("DLHUB_NO_PRIVATE_APIS", "1")
    assert not is_taken(exported(updating_its_own, X))
