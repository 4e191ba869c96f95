"""The checked call, generic kernels and models as they run."""
