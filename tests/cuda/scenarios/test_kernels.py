"""The GPU tests that need no framework but TVM, so that every run of the stand-in has them."""

from gpu.test_kernels import *  # noqa: F403
