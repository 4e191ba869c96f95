"""The native extension, for all layers. This is their one import from the top package."""

from dlhub import _native

__all__ = ["_native"]
