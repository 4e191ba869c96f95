"""The one form of a program: stages over buffers, read from TIR and written back to it."""
