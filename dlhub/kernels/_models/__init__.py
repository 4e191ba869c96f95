"""Whole models, as they are run on the Relax VM. This needs only TVM's runtime."""
