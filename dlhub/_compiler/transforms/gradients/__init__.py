"""Derivatives of a PrimFunc, as PrimFuncs. docs/gradients.md says how they are made."""
