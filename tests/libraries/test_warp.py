"""NVIDIA Warp, on the host."""

import warp

import dlhub
from support import libraries


def make(values):
    return warp.array(values, device="cpu")


def test_it_is_a_source_and_a_target():
    libraries.check_as_a_source(make)
    for to in (warp, warp.zeros(1, device="cpu")):
        libraries.check_as_a_target(to, warp.array.numpy)


def test_vectors_are_a_trailing_axis():
    points = warp.array(libraries.VALUES, dtype=warp.vec3, device="cpu")
    assert dlhub.convert(points, "torch").tolist() == libraries.VALUES.tolist()


def test_one_line_makes_it_first_class():
    libraries.check_once_registered(warp, make, warp.array.numpy)
