"""Whole models as they are run: their weights, their arguments' nesting, and the Relax VM."""
