"""Paddle, whose host has the index None."""

import paddle

from support import libraries


def test_it_is_a_source_and_a_target():
    libraries.check_as_a_source(paddle.to_tensor)
    for to in (paddle, paddle.zeros([1])):
        libraries.check_as_a_target(to, paddle.Tensor.numpy)


def test_one_line_makes_it_first_class():
    libraries.check_once_registered(paddle, paddle.to_tensor, paddle.Tensor.numpy)
