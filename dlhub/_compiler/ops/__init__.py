"""The operator set: array operators as plain functions over te tensors, for any front end.

    total = reductions.sum_(ctx, x, axes=-1, dtype="float32")
    root = elementwise.apply(ctx, functions.sqrt, total, dtype="float32")

Every operator follows these conventions:

- It takes a `Context` first, through which it stores intermediates, checks sizes and refuses.
- It promotes nothing. It takes a `dtype`, or keeps that of its operand. A half type is computed in
  float32 or wider, and rounded once.
- It gives NumPy's values, unless its docstring says otherwise. An axis may count from the end.
- It works out its result's shape. Where that takes a formula, a front end that has its own may
  pass `shape=`, so that the program spells each size in one way. That shape is trusted.
- Its operands must have the ranks and shapes that its docstring gives. The front end checks those,
  as it can name the user's arguments.
- It doesn't check an index that is data. The compiler adds that check to every kernel.

`arithmetic` and `functions` hold functions of single elements, for `elementwise.apply`. `context`,
`sizes`, `scalars`, `shapes`, `indexing`, `axes`, `loops` and `primitives` are what operators are
written with. Each other module is a family of operators.
"""
