"""Signatures, the checked call, and libraries and models as they are run. All of it is private."""
