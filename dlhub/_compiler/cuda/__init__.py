"""From a scheduled PrimFunc to code for a CUDA GPU."""
