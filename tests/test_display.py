"""Text and HTML forms."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import dlhub
from support import dlpack, kernels
from support.arrays import aligned

ATTACK = "<script>alert('&')</script>"


def parsed(thing):
    return ElementTree.fromstring(thing._repr_html_())


def test_a_plan_prints_as_a_table():
    plan = dlhub.explain({"a": aligned(4), "b": aligned(1024)[::-1]}, "torch")
    header, shared, copied, remedy, summary = repr(plan).splitlines()
    assert header.split() == ["array", "from", "to", "action", "reason"]
    assert re.match(r"x\['a'\] +float32\[4\] numpy cpu contiguous +torch cpu +share", shared)
    assert re.search(r"copy 4 KiB +its strides are \(-1,\)", copied)
    assert remedy.strip().startswith("to avoid it, make it contiguous")
    assert summary == "1 of 2 copied, 4 KiB in all"
    assert [svg.get("aria-label") for svg in parsed(plan).iter("svg")] == ["share", "copy 4 KiB"]


def test_explain_checks_its_options():
    with pytest.raises(dlhub.ArgumentError, match="Did you mean 'readonly'"):
        dlhub.explain(aligned(1), "torch", read_only=True)


def test_a_long_plan_shows_its_copies_first():
    plan = dlhub.explain([aligned(1)] * 5000 + [aligned(2)[::-1]], "torch")
    assert repr(plan).splitlines()[1].startswith("x[5000]")
    assert len(plan._repr_html_()) < 60_000


def test_a_view_draws_which_elements_it_covers_and_in_what_order():
    picture = parsed(dlhub.view(aligned((2, 4))[::-1, ::2])).find("svg")
    assert [cell.get("fill") != "none" for cell in picture.iter("rect")] == [1, 0, 1, 0, 1, 0, 1]
    assert [label.text for label in picture.iter("text")][:4] == ["2", "3", "0", "1"]


@pytest.mark.parametrize("shape", [(1 << 20, 1 << 20), (2,) * 40, (), (0, 3)])
def test_a_picture_is_small_and_reads_no_memory(shape):
    view = dlhub.view(dlpack.Producer(aligned(1), shape, data=4096, device_type=10))
    assert repr(view) in "".join(parsed(view).itertext())
    assert len(view._repr_html_()) < 16_000


def test_users_text_stays_text():
    plan = dlhub.explain({ATTACK: np.ones(2)}, "torch")
    kernel = dlhub.kernel("ffi.Array", f"mode: str = {ATTACK!r}")
    for thing in (plan, kernel):
        assert parsed(thing).find(".//script") is None
        assert "<script>" in "".join(parsed(thing).itertext())


@pytest.mark.slow
def test_kernels_libraries_and_models_show_their_parameters(tmp_path):
    add = dlhub.kernel(kernels.add())
    assert repr(add) == "<dlhub.Kernel add(x: float32[n], y: float32[n], out z: float32[n])>"
    dlhub.save(tmp_path / "a<b>.so", {"add": add})
    for thing in (add, dlhub.load(tmp_path / "a<b>.so")):
        assert "out z: float32[n]" in "".join(parsed(thing).itertext())
    exported = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(4, 2),))
    assert list(parsed(dlhub.model(exported)).itertext())[-3:] == [
        *("float32[4, 2]", "→", "float32[4, 3]")
    ]
    assert "No signature" in dlhub.kernel("ffi.Array")._repr_html_()
