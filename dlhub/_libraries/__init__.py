"""Shared libraries: their format, opening them, and the kernels inside."""
