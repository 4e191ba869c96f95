"""What torch refuses, or dlhub can't compile, is an error that says why."""

import pytest
import torch
from torch import tensor
from torch.nn import functional as F
from torch.testing import assert_close

import dlhub
from support.comparison import exported

# Of a 3 x 3 matrix and two indices.
INDEXING = {
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x[torch.arange(2), i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "index_put": lambda x, i: x.index_put([i], x[0]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 5),
    "scatter": lambda x, i: x.scatter(1, i[None], 5),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
}


@pytest.fixture(scope="module")
def indexing():
    def forward(self, x, indices):
        return {name: function(x, indices[name]) for name, function in INDEXING.items()}

    indices = {name: tensor([0, 2]) for name in INDEXING}
    return dlhub.model(exported(forward, torch.ones(3, 3), indices))


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_refused_just_where_torch_refuses_it(indexing, name):
    x = torch.arange(9.0).view(3, 3)
    for index in (2, 3, -1, -3, -4, 2**32, 2**63 - 1, -(2**63)):
        indices = {each: tensor([1, index if each == name else 0]) for each in INDEXING}
        try:
            expected = INDEXING[name](x, indices[name])
        except (IndexError, RuntimeError):
            with pytest.raises(dlhub.ArgumentError, match="an index must be"):
                indexing(x, indices)
        else:
            assert_close(indexing(x, indices)[name], expected)


def test_a_constant_index_out_of_range_is_refused():
    program = exported(
        lambda self, x: x + self.w[self.i], torch.ones(1), w=torch.ones(2), i=tensor([2])
    )
    with pytest.raises(dlhub.Error, match="an index must be"):
        dlhub.model(program)(torch.ones(1))


def test_an_integer_divisor_of_zero_is_refused():
    def forward(self, x, a, b, c, d):
        return x // a, x % b, x.fmod(c), x.div(d, rounding_mode="trunc")

    model = dlhub.model(exported(forward, *(tensor([1]) for _ in range(5))))
    for divisors in 1 - torch.eye(4, dtype=torch.long):
        with pytest.raises(dlhub.ArgumentError, match="divisor must not be 0"):
            model(tensor([1]), *divisors[:, None])
    with pytest.raises(dlhub.Error, match="by 0"):
        dlhub.model(exported(lambda _, x: x // 0, tensor([1])))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x, 0.5, training=True), r"dropout.*random.*\.eval\(\)"),
        (lambda x: x + torch.randn_like(x), r"randn_like.*pass the random numbers as an input"),
        (lambda x: torch.linalg.inv(x), r"no operator for .*aten.linalg_inv_ex.*leave that part"),
        (lambda x: torch.fft.fft(x).real, r"aten._fft_r2c"),
    ],
)
def test_a_refusal_names_the_operator_and_a_remedy(function, message):
    with pytest.raises(dlhub.Error, match=message):
        dlhub.model(exported(lambda _, x: function(x), torch.ones(2, 2)))
