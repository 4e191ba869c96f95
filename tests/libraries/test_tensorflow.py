"""TensorFlow, whose memory never changes and whose export aborts on a dtype that DLPack lacks."""

import numpy as np
import pytest
import tensorflow as tf

import dlhub
from support import kernels, libraries


def test_it_is_a_source_and_a_target():
    libraries.check_as_a_source(tf.constant)
    libraries.check_as_a_source(tf.Variable)
    for to in (tf, tf.experimental.dlpack, tf.zeros(1)):
        libraries.check_as_a_target(to, np.array)


def test_what_it_is_given_can_be_computed_on():
    x = np.arange(65, dtype="f")
    for start in range(17):  # it aborts on memory that is off 64 bytes
        assert (dlhub.convert(x[start:], tf) + 1).numpy()[0] == start + 1


def test_its_memory_is_read_only():
    for _ in range(2):
        s = dlhub.convert(tf.constant(2.0), "numpy")
        with pytest.raises(ValueError, match="read-only"):
            s *= 50
        dlhub.convert(tf.constant(2.0), "torch").mul_(50)
        assert tf.constant(2.0).numpy() == 2
    x = tf.ones(2)
    with pytest.raises(dlhub.ExchangeError, match="must be writable"):
        dlhub.kernel(kernels.add())(x, x, out=tf.zeros(2))
    with pytest.raises(dlhub.ExchangeError, match="must be writable"):
        dlhub.convert(np.ones(2, "f"), tf, out=tf.zeros(2))


@pytest.mark.parametrize("make", [tf.Variable, tf.keras.Variable])
def test_a_variable_gives_the_values_that_it_has_then(make):
    variable = make([1.0, 2.0])
    before = dlhub.convert(variable, "numpy")
    variable.assign_add([1.0, 1.0])
    assert (before.tolist(), dlhub.convert(variable, "numpy").tolist()) == ([1, 2], [2, 3])


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.constant(["text"]),
        lambda: tf.Variable(["text"]),
        lambda: tf.constant([1], tf.qint8),
        lambda: tf.Variable(1.0).handle,
        lambda: tf.ragged.constant([[1.0], [2.0, 3.0]]),
        lambda: tf.sparse.from_dense([1.0, 0.0]),
    ],
)
def test_what_dlpack_lacks_is_refused(make):
    dlhub.convert(tf.ones(1), "numpy")
    with pytest.raises(dlhub.Error, match=r"must (be|have a dtype that DLPack has, got [sqr])"):
        dlhub.convert(make(), "numpy")


def test_a_symbolic_tensor_is_refused():
    with pytest.raises(dlhub.ExchangeError, match=r"outside tf\.function"):
        tf.function(lambda x: dlhub.convert(x, "numpy"), autograph=False)(tf.ones(2))


def test_one_line_makes_it_first_class():
    weights = {"w": tf.Variable([1.0, 2.0])}
    assert dlhub.convert(weights, "numpy")["w"] is weights["w"]  # it has only __array__
    libraries.check_once_registered(tf, tf.constant, np.array)
    assert dlhub.convert(weights, "numpy")["w"].tolist() == [1, 2]
    assert not dlhub.convert(tf.constant(2.0), "numpy").flags.writeable
    assert isinstance(dlhub.kernel(kernels.add())(*[tf.Variable([1.0])] * 2), tf.Tensor)


def test_its_bare_capsule_is_read_only_too():
    assert dlhub.view(tf.experimental.dlpack.to_dlpack(tf.ones(4))).readonly
