"""Kernels that are written once, as a Python function, and traced for each kind of call."""
