"""From a program to a program: checks, widening, fusion, gradients and batching."""
