"""`profile`: every copy that is carried out, by source line and reason."""

import inspect
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dlhub
from support import kernels
from support.arrays import aligned


@pytest.fixture(scope="module")
def add():
    return dlhub.kernel(kernels.add())


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_copies_are_grouped_by_line_and_reason_with_the_most_bytes_first():
    with dlhub.profile() as found:
        for size in range(1, 101):
            small = next_line()
            dlhub.convert(np.ones(2 * size, "u1")[::-size], "torch")
            dlhub.convert(np.ones(size), "torch")
        large = next_line()
        dlhub.convert({"w": jnp.ones(1000)}, "torch")
    dlhub.convert(jnp.ones(1000), "torch")
    assert [(s.location, s.count, s.bytes_copied) for s in found.steps] == [
        (large, 1, 4000),
        (small, 100, 200),
    ]
    assert (found.copies, found.bytes_copied) == (True, 4200)
    planned = dlhub.explain({"w": jnp.ones(1000)}, "torch").steps[0]
    assert vars(planned).items() <= vars(found.steps[0]).items()
    assert "readonly=True" in str(found)
    assert str(found).endswith("101 copies, 4.102 KiB in all")


def test_sharing_and_explaining_are_not_copies(add):
    x = aligned(4)
    with dlhub.profile() as found:
        dlhub.convert(x, "jax")
        dlhub.explain(x[::-1], "jax")
        add(x, x)
    assert (found.copies, found.bytes_copied, found.steps) == (False, 0, ())
    assert str(found) == "no copies"


def test_it_sees_every_kind_of_copy_that_the_native_path_has_made_before(add):
    x, out, frozen = aligned(8), torch.empty(8), jnp.ones(8)
    negate = dlhub.bridge(torch.Tensor.neg_, "torch")
    copiers = [
        (32, lambda: dlhub.convert(x, "torch", copy=True)),
        (32, lambda: dlhub.convert(x, "torch", dtype="float16")),
        (32, lambda: dlhub.convert(x, "torch", out=out)),
        (16, lambda: add(x[::2], x[:4])),
        (16, lambda: add(out[:4], out[:4], x[::2])),
        (32, lambda: dlhub.bridge(torch.sin, "torch")(frozen)),
        (64, lambda: negate(x[::-1]) is None),
        (32, lambda: dlhub.view(frozen).__dlpack__()),
    ]
    for nbytes, copy in copiers:
        copy(), copy()
        with dlhub.profile() as found:
            copy()
        assert found.bytes_copied == nbytes, found


def test_a_kernels_copy_has_the_kernels_and_the_parameters_name(add):
    with dlhub.profile() as found:
        line = next_line()
        add(aligned(4), aligned(8)[::2])
    assert [(step.name, step.location) for step in found.steps] == [("add: y", line)]


def test_it_sees_other_threads_and_compiled_functions():
    x, sine = jnp.ones(4), jax.jit(dlhub.bridge(np.sin, "numpy"))
    sine(x).block_until_ready()
    with dlhub.profile() as outer:
        thread = threading.Thread(target=lambda: dlhub.convert(x, "torch"))
        thread.start(), thread.join()
        with dlhub.profile() as inner:
            sine(x).block_until_ready()
    assert {step.name for step in inner.steps} == {"sin: args[0]", "sin: the result"}
    assert outer.bytes_copied == inner.bytes_copied + 16


def test_an_error_closes_it_and_it_cannot_be_opened_twice():
    found = dlhub.profile()
    with pytest.raises(dlhub.ArgumentError, match="already open"), found, found:
        pass
    dlhub.convert(jnp.ones(2), "torch")
    assert not found.copies


def test_users_text_stays_text_in_its_html():
    with dlhub.profile() as found:
        dlhub.convert({"<script>": jnp.ones(2)}, "torch")
    assert "&lt;script&gt;" in found._repr_html_()
    assert "<script>" not in found._repr_html_()
