"""Calls that a framework traces or differentiates, gradient rules, and `bridge`."""
