"""Keeps a program's arithmetic as it was written, on its way through TVM.

TVM treats floats as reals and integers as unbounded, in its constructors, in its simplifier and in
the code that it generates. docs/values.md has the rule that dlhub keeps instead.

- `building` makes te programs that TVM hasn't simplified.
- `sealing` hides each operation on `data` in a call, so that TVM's passes simplify only indices.
- `accumulators` and `sums` keep long sums accurate.
- `expansion` turns the calls into `formulas` and instructions, after TVM's last simplification.
- `narrow_floats` has the casts and the storage of half types and float8.
"""
