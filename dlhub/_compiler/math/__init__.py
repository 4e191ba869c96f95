"""Math functions in the form that vector loops need."""

from tvm import ir

from dlhub._compiler.analysis.aliases import Expr


def has_vector_form(call: Expr) -> bool:
    """Whether a loop that makes this call can be vectorized."""
    return isinstance(call.op, ir.Op) and bool(call.op.get_attr("TVectorizable"))
