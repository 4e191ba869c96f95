"""The signature that a PrimFunc declares, and how a user's may differ from it."""
