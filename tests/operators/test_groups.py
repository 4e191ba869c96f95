"""Counts, bags and mixtures of experts, against torch."""

import pytest
import torch
import transformers
from torch.nn import functional
from torch.testing import assert_close

import dlhub
from support.comparison import exported

NAN, INF = float("nan"), float("inf")


def checked(function, *calls):
    """The model of `function`, which has given torch's results for each call's arguments."""
    model = dlhub.model(exported(lambda _, *arguments: function(*arguments), *calls[0]))
    for arguments in calls:
        assert_close(model(*arguments), function(*arguments), equal_nan=True)
    return model


def test_histc_takes_a_range_or_finds_one():
    def counts(x, y):
        return torch.histc(x, 10, -0.3, 0.7), torch.histc(y, 4)

    edges = torch.cat([torch.linspace(-0.3, 0.7, 11), torch.tensor([NAN, INF, -1])])
    model = checked(counts, (edges, torch.arange(6.0).view(2, 3)), (-edges, torch.ones(2, 3)))
    for odd in (NAN, INF):
        with pytest.raises(dlhub.Error):
            model(edges, torch.tensor([[0, 1, odd]] * 2))


def test_bincount_has_the_length_that_its_data_needs():
    def counts(x, weights):
        return torch.bincount(x, minlength=3), torch.bincount(x, weights)

    weights = torch.tensor([0.5, 1, 2])
    model = checked(counts, *((torch.tensor(x), weights) for x in ([5, 0, 5], [0, 0, 1])))
    with pytest.raises(dlhub.Error):
        model(torch.tensor([1, -1, 0]), weights)


def test_bags_may_be_empty_padded_or_weighted():
    def bags(table, ids, starts, scales):
        return [
            functional.embedding_bag(ids, table, starts, mode="max", padding_idx=1),
            functional.embedding_bag(ids, table, starts, padding_idx=1, include_last_offset=True),
            functional.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=scales),
        ]

    table = torch.tensor([[-1, NAN], [2, 3], [-4, -5], [6, 7]])
    ids, scales = torch.tensor([0, 2, 1, 1, 2, 0]), torch.arange(6.0)
    model = checked(bags, (table, ids, starts := torch.tensor([0, 2, 2, 3, 6]), scales))
    with pytest.raises(dlhub.Error):
        model(table, ids + 2, starts, scales)


def test_mixtral():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**sizes, **heads, initializer_range=0.5, use_cache=False)
    net, ids = transformers.MixtralForCausalLM(config).eval(), torch.arange(6)[None]
    model = dlhub.model(torch.export.export(net, (ids,)))
    for each in (ids, ids * 7):
        assert_close(model(each).logits, net(each).logits, rtol=1e-4, atol=1e-4)
