"""The parts of the rule for contractions: slices of the operands, and ways to multiply them."""
