"""From a scheduled PrimFunc to machine code for a CPU."""
