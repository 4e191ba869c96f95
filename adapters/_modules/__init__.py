"""Modules across frameworks: what needs both torch and JAX. It is imported on first use."""
