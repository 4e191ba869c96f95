"""A model that needs no framework."""

from tvm import ir, relax

import dlhub


def dense(weights, **options):
    """tanh(x @ weights), for any number of rows."""
    rows, builder = ir.Var("rows", "int64"), relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType([rows, len(weights)], "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(relax.op.tanh(relax.op.matmul(x, relax.const(weights))))
        builder.emit_func_output(result)
    return dlhub.model(builder.get(), **options)
