"""What a bridged function does to its arguments reaches its caller."""

import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dlhub
from dlhub import _native
from dlhub._arrays import overlaps
from support.arrays import aligned


@pytest.fixture(autouse=True, params=["native", "planned"])
def path(request, monkeypatch):
    if request.param == "planned":
        monkeypatch.setattr(_native, "try_enter", lambda *args, **options: None)


def in_torch(function, *args, **named):
    return dlhub.bridge(function, "torch")(*args, **named)


@dataclasses.dataclass
class State:
    total: object
    steps: int = 0


def test_a_container_with_no_array_is_the_callers_own():
    log, seen = [], {}

    def function(x, log, *, seen):
        log.append(len(x))
        seen["x"] = True

    in_torch(function, np.ones(3), log, seen=seen)
    assert (log, seen) == ([3], {"x": True})


@pytest.mark.parametrize("kind", [list, collections.deque, collections.UserList])
def test_changes_to_a_list_of_arrays_come_back_in_the_callers_framework(kind):
    first, second = np.zeros(2), np.ones(2)
    log = kind([first, second])

    def function(log):
        log.reverse()
        log.append(log[0] + 1)

    in_torch(function, log)
    assert (log[0] is second, log[1] is first) == (True, True)
    assert (type(log[2]), log[2].tolist()) == (np.ndarray, [2, 2])


def test_changes_to_nested_dicts_and_records_come_back():
    kept = np.ones(1)
    state = State(np.ones(2))
    cache = {"old": np.ones(1), "kept": kept, "state": (state,)}

    def function(cache):
        cache["new"] = cache.pop("old") * 3
        cache["state"][0].total = cache["state"][0].total * 2
        cache["state"][0].steps += 1

    in_torch(function, cache=cache)
    assert list(cache) == ["kept", "state", "new"]
    assert (cache["kept"] is kept, cache["state"][0] is state) == (True, True)
    assert (type(cache["new"]), cache["new"].tolist()) == (np.ndarray, [3])
    assert (type(state.total), state.total.tolist(), state.steps) == (np.ndarray, [2, 2], 1)


def test_a_container_that_comes_twice_is_one_container():
    log = [np.ones(1)]
    in_torch(lambda a, b: (a.append("a"), b.append("b")), log, log)
    assert log[1:] == ["a", "b"]


def test_what_was_logged_before_an_error_is_kept():
    log = [np.ones(1)]
    with pytest.raises(ZeroDivisionError):
        in_torch(lambda log: (log.append("began"), 1 / 0), log)
    assert log[1:] == ["began"]


def set_ends(a, b):
    a[0], b[-1] = 1, 2


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "c16"])
@pytest.mark.parametrize(
    "parts",
    [
        lambda x: (x[::-1], x[::-1]),
        lambda x: (x[:0:-1], x[-2::-1]),
        lambda x: (x[::-2], x[::-1]),
        lambda x: (x[1:], x[::-1][:3]),
    ],
)
def test_overlapping_copies_keep_both_writes(parts, dtype):
    x, expected = np.zeros(5, dtype), np.zeros(5, dtype)
    in_torch(set_ends, *parts(x))
    set_ends(*parts(expected))
    assert x.tolist() == expected.tolist()


def test_the_same_elements_given_twice_are_one_copy():
    x = np.zeros(3)
    in_torch(lambda a, b: (a.add_(1), b.add_(a)), x[::-1], x[::-1])
    assert x.tolist() == [2, 2, 2]


def test_two_writes_to_one_element_have_no_known_order_and_are_refused():
    x, apart = np.zeros(3), np.zeros(2)
    with pytest.raises(dlhub.ExchangeError, match=r"args\[2\] had to be copied.*same element"):
        in_torch(lambda *all: [a.add_(1) for a in all], apart[::-1], x[:0:-1], x[1::-1])
    assert not x.any()
    assert not apart.any()


def test_a_copy_does_not_undo_a_write_to_the_functions_own_array():
    own = torch.zeros(3)
    in_torch(set_ends, own, own.numpy()[::-1][:2])
    assert own.tolist() == [1, 2, 0]
    in_torch(lambda own, copied: own.add_(1), own, own.numpy()[::-1])
    assert own.tolist() == [2, 3, 1]


def test_a_write_to_a_read_only_array_in_a_container_is_named():
    with pytest.raises(dlhub.ExchangeError, match=r"kwargs\['xs'\]\[1\] is read-only"):
        in_torch(lambda xs: xs[1].add_(1), xs=[jnp.ones(2), jnp.ones(2)])


def test_many_arguments_are_not_compared_in_pairs(monkeypatch):
    compared, overlap = [], overlaps.overlap
    monkeypatch.setattr(overlaps, "overlap", lambda *pair: compared.append(1) or overlap(*pair))
    rows, columns = aligned((1000, 4)), aligned((4, 1000))
    arrays = [*rows[:500], *rows[500:, ::-1], *columns.T[:500], *columns.T[500:, ::-1]]
    in_torch(lambda arrays: [each.add_(1) for each in arrays] and None, arrays)
    assert (rows == 1).all()
    assert (columns == 1).all()
    assert len(compared) <= len(arrays)
