"""ONNX Runtime's values, whose capsules don't keep the memory that they were made over."""

import onnxruntime
from onnxruntime import OrtValue

from support import libraries


def test_it_is_a_source_and_a_target():
    libraries.check_as_a_source(OrtValue.ortvalue_from_numpy)
    for to in (onnxruntime, OrtValue.ortvalue_from_numpy(libraries.VALUES)):
        libraries.check_as_a_target(to, OrtValue.numpy)


def test_one_line_makes_it_first_class():
    libraries.check_once_registered(onnxruntime, OrtValue.ortvalue_from_numpy, OrtValue.numpy)
