"""The statement that raises when a claim is false, and what it says."""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tvm import ir, tirx

from dlhub._base.ffi import REFUSAL
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import is_buffer, is_integer
from dlhub._compiler.tir.rewrites import refusal
from dlhub._compiler.transforms.checks.claims import Claim, ClaimKind

Refuse: TypeAlias = Callable[[Claim, Expr, Expr, Expr | None], Stmt]
"""Takes a claim, the condition that it holds, its value and its length."""

_MESSAGE_BYTES = 1024
_NUMBERS = 10  # TVM gives a C function one type, so each call of snprintf passes as many
_PROBLEMS = {
    ClaimKind.INDEX: (
        "an index must be from 0 to below {length}, the length of {subject}, got {value}"
    ),
    ClaimKind.DIVISOR: "an integer divisor must not be 0, got 0",
    ClaimKind.INT32: "{subject} must fit in an int32, got {value}",
}
_REMEDIES = {
    ClaimKind.INDEX: "Pass sizes and indices that fit the arrays",
    ClaimKind.DIVISOR: "Pass other divisors, or divide floats",
    ClaimKind.INT32: "Declare the kernel's sizes as int64",
}


def plain(name: str) -> Refuse:
    """A fixed message, which any host code can give."""

    def refuse(claim: Claim, holds: Expr, value: Expr, length: Expr | None) -> Stmt:
        problem = _problem(claim, str, length=_text(length), value=f"{_text(value)} out of range")
        return refusal(holds, f"{name}: {problem}. {_remedy(claim)}")

    return refuse


def with_numbers(name: str, parameters: Sequence[ir.Var]) -> Refuse:
    """A message that holds the value and the call's sizes. The C library formats it."""
    named = [var for var in parameters if not is_buffer(var) and is_integer(var)]
    sizes = [var for var in named if not var.name.endswith("elem_offset")][: _NUMBERS - 2]

    def refuse(claim: Claim, holds: Expr, value: Expr, length: Expr | None) -> Stmt:
        problem = _problem(claim, escaped, length="%lld", value="%lld")
        where = ", ".join(f"{escaped(size.name)}=%lld" for size in sizes)
        pattern = f"{escaped(name)}: {problem}{where and f' ({where})'}. {_remedy(claim)}"
        shown = {ClaimKind.INDEX: [length, value], ClaimKind.INT32: [value]}.get(claim.kind, [])
        return formatted(holds, pattern, [*shown, *sizes])

    return refuse


def reported(name: str, claim: Claim) -> str:
    """The format of what a GPU's thread reports. Its one `%s` is for an index."""
    problem = _problem(
        claim,
        escaped,
        length=escaped(_text(claim.length)),
        value="%s" if claim.kind is ClaimKind.INDEX else "one that doesn't",
    )
    return (
        f"{escaped(name)}: {problem}. The GPU found that after the call had returned, and the "
        f"call's results are wrong. {_remedy(claim)}"
    )


def formatted(holds: Expr, pattern: str, numbers: Sequence[Expr]) -> Stmt:
    """A statement that raises an ArgumentError unless `holds`. `numbers` fill its `%lld`s."""
    space = tirx.tvm_stack_alloca("shape", _MESSAGE_BYTES // 8)
    message, padded = ir.Var("message", space.ty), [*numbers, *[0] * _NUMBERS][:_NUMBERS]
    arguments = [message, index(_MESSAGE_BYTES), ir.StringImm(pattern), *map(index, padded)]
    calls = [
        tirx.call_extern("int32", "snprintf", *arguments),
        tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", ir.StringImm(REFUSAL), message),
        tirx.tvm_throw_last_error(),
    ]
    raising = tirx.SeqStmt([tirx.Bind(message, space), *map(tirx.Evaluate, calls)])
    return tirx.IfThenElse(tirx.Not(holds), raising, None)


def escaped(text: str) -> str:
    return text.replace("%", "%%")


def _problem(claim: Claim, escape: Callable[[str], str], **numbers: str) -> str:
    if claim.kind is ClaimKind.REQUIRED:
        return escape(claim.subject.rpartition(". ")[0])
    return _PROBLEMS[claim.kind].format(subject=escape(_text(claim.subject)), **numbers)


def _remedy(claim: Claim) -> str:
    return _REMEDIES.get(claim.kind) or claim.subject.rpartition(". ")[2]


def _text(expression: object) -> str:
    return re.sub(r"T\.(?:int64\((-?\w+)\)|Cast\(\"int64\", (\w+)\)|)", r"\1\2", str(expression))
