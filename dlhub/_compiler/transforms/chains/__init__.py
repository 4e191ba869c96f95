"""Runs a chain of reductions a tile of rows at a time, so that its large arrays are never whole.

Before:  s[i, j] = sum(q[i, c] * k[j, c])          After:  for each tile of rows i:
         m[i] = max(s[i, j])                                   s[i', j] = sum(q[i, c] * k[j, c])
         p[i, j] = exp(s[i, j] - m[i])                         m[i] = max(s[i', j])
         y[i, e] = sum(p[i, j] * v[j, e])                      p[i', j] = exp(s[i', j] - m[i])
                                                               y[i, e] = sum(p[i', j] * v[j, e])

`i'` counts from the start of the tile, so `s` and `p` hold one tile. A tile has whole rows, and so
no reduction along a row has to be rescaled. One across the rows, such as the gradient of `k`, adds
each tile's part to its totals.

`finding` finds the chains, `tiles` cuts them, and `masks` finds the columns that a tile can leave
out, with a proof from `intervals`. Each device then gives the stages of a tile its usual rules.
"""
