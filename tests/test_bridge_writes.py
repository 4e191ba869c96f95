"""What a bridged function does to its arguments reaches its caller."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm_ffi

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


def double_into(x, out):
    out[...] = x * 2


def test_a_write_beside_a_tracked_argument_arrives_and_is_tracked():
    x, rows = torch.ones(2, requires_grad=True), torch.zeros(2, 2)
    dlhub.bridge(double_into, "numpy")(x, rows[:, 1])
    assert rows.tolist() == [[0, 2], [0, 2]]
    with pytest.raises(dlhub.ArgumentError, match="numpy function, so no gradient"):
        rows.sum().backward()


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda f, x, out: f(out, x), r"args\[1\] is a leaf that requires grad"),
        (lambda f, x, out: f(x, dlhub.view(out)), r"args\[1\] is no tensor"),
        (lambda f, x, out: f(x, out, out[1:]), r"args\[1\] overlaps another argument"),
        (lambda f, x, out: torch.vmap(f)(x[None], out[None]), "can't be updated under torch.func"),
    ],
)
def test_a_write_that_torch_cannot_track_is_refused(call, problem):
    x, out = torch.ones(2, requires_grad=True), torch.zeros(2)
    function = dlhub.bridge(lambda x, out, *_: double_into(x, out) or x, "numpy")
    with pytest.raises(dlhub.ExchangeError, match=problem):
        call(function, x, out)
    assert (x.tolist(), out.tolist()) == ([1, 1], [0, 0])


TRANSFORMS = {"jit": jax.jit, "grad": jax.grad, "vmap": jax.vmap}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_write_under_jaxs_transforms_is_refused_unless_nothing_is_lost(transform):
    def run(function, **options):
        bridged = dlhub.bridge(function, "torch", **options)
        return transform(lambda x: bridged(x).sum())(jnp.ones(2)).tolist()

    with pytest.raises(dlhub.ExchangeError, match=r"args\[0\] is read-only.*copy=True"):
        run(lambda x: x.mul_(2) + 0)
    expected = transform(lambda x: (2 * x).sum())(jnp.ones(2)).tolist()
    assert run(lambda x: x.mul_(2) + 0, copy=True) == expected
    assert run(lambda x: x.mul_(2)) == expected


def test_a_write_that_only_the_real_values_cause_is_refused():
    clipped = jax.jit(dlhub.bridge(lambda x: x.clamp_(max=1) + 0, "torch"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"args\[0\] is read-only"):
        clipped(jnp.full(2, 5.0)).block_until_ready()


def test_a_change_to_a_container_under_a_transform_is_refused():
    def remember(cache):
        cache["double"] = cache["x"] * 2
        return cache["double"]

    x = torch.ones(2, requires_grad=True)
    with pytest.raises(dlhub.ArgumentError, match="remember changed a dict of arrays"):
        dlhub.bridge(remember, "jax")({"x": x})
    with pytest.raises(dlhub.ArgumentError, match="remember changed a dict of arrays"):
        jax.jit(dlhub.bridge(remember, "torch"))({"x": jnp.ones(2)})
    assert dlhub.bridge(remember, "jax", copy=True)({"x": x}).tolist() == [2, 2]


def test_the_run_on_samples_leaves_the_functions_own_arrays_alone():
    def tally(x, total):
        total += x
        return x

    total = np.zeros(2, np.float32)
    jax.jit(lambda x: dlhub.bridge(tally, "numpy")(x, total))(jnp.ones(2)).block_until_ready()
    assert total.tolist() == [1, 1]


def negate_second(x, y):
    np.negative(y, out=y)


def unsigned(function):
    bridged = dlhub.bridge(function, "numpy", readonly=True)
    return dlhub.kernel(tvm_ffi.convert(lambda *args: bridged(*args)))


WRITERS = {"bridge": lambda function: dlhub.bridge(function, "numpy"), "kernel": unsigned}
# Each gives a loss, and a way to the memory that autograd has saved for it.
SAVED = {
    "itself": lambda w, x: ((w * x).sum(), x),
    "its base": lambda w, x: ((w * x).sum(), x[:1]),
    "a view of it": lambda w, x: ((w * x[:]).sum(), x),
    "an output": lambda w, x: ((y := w.exp()).sum(), y.detach()),
    "a dlhub.View": lambda w, x: ((w * x).sum(), dlhub.view(x)),
    "staged": lambda w, x: ((w * x).sum(), x[1:]),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("writer", WRITERS)
def test_autograd_is_told_of_a_write_to_what_it_saved_and_not_of_a_read(writer, saved):
    function, w = WRITERS[writer](negate_second), torch.zeros(2, requires_grad=True)
    function(torch.ones(2), torch.ones(2))  # a kernel's first call is planned
    loss, array = SAVED[saved](w, torch.ones(2))
    function(array, torch.ones(2))
    assert torch.autograd.grad(loss, w, retain_graph=True)[0].tolist() == [1, 1]
    function(torch.ones(2), array)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_what_autograd_may_have_saved_is_copied_to_be_checked():
    x, total = torch.ones(4), dlhub.bridge(lambda x: float(x.sum()), "numpy")
    with dlhub.profile() as unsaved:
        total(x), total(x[1:])
    loss = (torch.ones(4, requires_grad=True) * x).sum()
    with dlhub.profile() as saved:
        assert total(x) == loss.item()
    assert (unsaved.bytes_copied, saved.bytes_copied) == (0, 16)
