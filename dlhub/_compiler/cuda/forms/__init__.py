"""The shapes of work that a GPU has rules for, beyond maps and reductions, and how each is read."""
