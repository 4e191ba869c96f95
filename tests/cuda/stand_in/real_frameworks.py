"""A pytest plugin that runs the GPU tests with the CUDA builds of torch, JAX and CuPy."""

import pytest

from stand_in import gpu, real_cupy, real_jax, real_torch  # noqa: F401


@pytest.fixture(autouse=True)
def _verdict(request):
    """Only a control may race, and it must."""
    yield
    gpu.synchronize()
    gpu.library.stand_in_take(0)
    violations = gpu.take_violations()
    if request.node.name.startswith("test_control"):
        assert violations
        violations = [text for text in violations if "is not ordered" not in text]
    assert violations == []
