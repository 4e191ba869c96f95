"""Pickled plans look for `Step` here."""

from dlhub._exchange.report import Plan, Step

__all__ = ["Plan", "Step"]
