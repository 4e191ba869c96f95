"""A model that needs no framework."""

from tvm import ir, relax

import dlhub


def dense(*layers, **options):
    """tanh(x @ weights) for each layer's weights in turn, for any number of rows."""
    rows, builder = ir.Var("rows", "int64"), relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType([rows, len(layers[0])], "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            y = x
            for weights in layers:
                y = builder.emit(relax.op.tanh(relax.op.matmul(y, relax.const(weights))))
            result = builder.emit_output(y)
        builder.emit_func_output(result)
    return dlhub.model(builder.get(), **options)
