"""Updates in place, through operators that give a view at some sizes and a copy at others."""

import io

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import dlhub
from support.comparison import exported


def updating(view):
    def forward(x):
        y = x * 2
        view(y).add_(1)
        return y

    return forward


def updating_the_base(x):
    y = x * 2
    flat = y.t().flatten()
    y[:, 1:] = 0
    return flat


def updating_without_gradients(x):
    y = x * 2
    with torch.no_grad():
        z = y.t().reshape(-1).neg_()
    return torch.cat([y.flatten(), z])


def values(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def model_of(function, *example, saved=False):
    program = exported(lambda _, x: function(x), values(*example), sizes=[{0: Dim.AUTO}])
    if saved:
        torch.export.save(program, file := io.BytesIO())
        file.seek(0)
        program = torch.export.load(file)
    return dlhub.model(program)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        updating(lambda y: y.t().reshape(y.shape)),
        updating(lambda y: y.t().reshape_as(y)),
        updating(lambda y: y.t().ravel()),
        updating(lambda y: y.t().contiguous()),
        updating(lambda y: y[:, :3].contiguous().split(2, 1)[0]),
        updating(lambda y: y.type_as(y).t().flatten()),
        updating(lambda y: torch.dropout(y.t().flatten(), 0.5, False)),
        updating_the_base,
        updating_without_gradients,
    ],
)
def test_a_copy_that_becomes_a_view_is_refused(function, saved):
    model = model_of(function, 6, 33, saved=saved)
    for rows in (2, 9):
        assert_close(model(values(rows, 33)), function(values(rows, 33)))
    with pytest.raises(dlhub.ArgumentError, match="export it again with an example of such sizes"):
        model(values(1, 33))


def test_a_slice_that_becomes_whole_is_refused():
    def forward(x):
        y = x.t().clone(memory_format=torch.contiguous_format)
        y[:, :3].reshape(-1).neg_()
        return y

    model = model_of(forward, 6, 5)
    assert_close(model(values(4, 5)), forward(values(4, 5)))
    with pytest.raises(dlhub.ArgumentError, match="a view at some sizes"):
        model(values(3, 5))


def test_an_update_reaches_through_a_dropout_that_is_off():
    function = updating(torch.nn.Dropout().eval())
    assert_close(model_of(function, 6, 5)(values(2, 5)), values(2, 5) * 2 + 1)


def with_a_residual(x):
    y = x * 2
    return y.transpose(1, 2).reshape(x.shape).relu_() + y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 9).transpose(0, 1).flatten().relu_(),  # nothing reads it
        lambda x: x.transpose(0, 1).flatten() + (x - 9).relu_().flatten(),  # nothing writes it
        updating(lambda y: y.flatten(1)),  # always a view
        updating(lambda y: y.transpose(0, 1).reshape(-1).double()),  # a cast copies
        with_a_residual,  # always a copy
    ],
)
def test_a_batch_of_one_is_taken_where_no_update_can_tell(function):
    model = model_of(function, 6, 3, 4)
    for rows in (1, 2):
        assert_close(model(values(rows, 3, 4)), function(values(rows, 3, 4)))


def test_sizes_that_depend_on_the_data_are_refused_only_where_they_decide():
    def selecting(view):
        return lambda x: updating(view)(x[x[:, 0] > 4])

    function = selecting(torch.flatten)
    assert_close(model_of(function, 6, 5)(values(2, 5)), function(values(2, 5)))
    with pytest.raises(dlhub.Error, match="sizes that depend on the data"):
        model_of(selecting(lambda y: y.t().flatten()), 6, 5)
