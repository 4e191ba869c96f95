"""One array: how it is described, read from a framework, allocated and copied."""
