"""Each doubtful claim as loops that test it, before the outermost statement that allows it."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import Expr, IrNode, Stmt
from dlhub._compiler.tir.dtypes import limits
from dlhub._compiler.tir.expressions import DIVISIONS, folded, index, wide
from dlhub._compiler.tir.nodes import buffers_in, dtype_of, find, is_buffer, is_integer, is_pure
from dlhub._compiler.tir.scopes import Frame, Guard, Let, Loop, Scope
from dlhub._compiler.transforms.checks import refusals
from dlhub._compiler.transforms.checks.claims import Claim, ClaimKind, Claims


def with_checks(name: str, claims: Claims) -> tuple[tirx.PrimFunc, list[Stmt]]:
    """The function with the checks that must be inside it, and the checks that can precede it."""
    function, before = claims.function, dict[Stmt, list[Stmt]]()
    for claim in claims.distinct:
        if placed := _placed(claims, claim, refusals.with_numbers(name, claims.parameters)):
            before.setdefault(placed[0], []).append(placed[1])
    first = before.pop(function.body, [])

    def preceded(statement: Stmt) -> Stmt:
        if statement not in before:
            return statement
        checks = tirx.stmt_seq(*before.pop(statement))
        return tirx.SeqStmt([_as_block(checks) if has_blocks else checks, statement])

    if before:
        has_blocks = bool(find(function.body, s_tir.SBlock))
        function = tvm_ffi.structural_map(function, (tirx.Stmt, preceded), order="pre")
    return function, first


def check_on_host(name: str, claims: Claims, claim: Claim) -> Stmt | None:
    """The claim's check, if it can precede the function and reads no array."""
    anchor, check = _placed(claims, claim, refusals.plain(name)) or (None, None)
    is_first = anchor is not None and anchor.same_as(claims.function.body)
    return check if is_first and not buffers_in(check) else None


def _placed(claims: Claims, claim: Claim, refuse: refusals.Refuse) -> tuple[Stmt, Stmt] | None:
    """The statement to precede, and the check. None if the value can't be evaluated twice."""
    frames, anchors = claim.scope.frames, claim.scope.anchors
    for anchor, depth in anchors:
        value, length, around = _without_lets(claim, frames[depth:])
        parts = [value, length, *map(_parts, around)]
        defined = {*claims.parameters, *(f.var for f in frames if isinstance(f, Loop | Let))}
        is_movable = claims.views.changed_by(anchor).isdisjoint(buffers_in(parts)) and all(
            is_buffer(var) or var in defined for var in find(parts, ir.Var)
        )
        if is_pure(parts) and (is_movable or anchor.same_as(anchors[-1][0])):
            value = wide(value)
            check = refuse(claim, _holds(claim.kind, value, length), value, length)
            for frame in reversed(around):
                check = _inside(frame, check)
            if not isinstance(claim.sufficient, tirx.IntImm):
                check = tirx.IfThenElse(tirx.Not(claim.sufficient), check, None)
            check = tvm_ffi.structural_map(check, (DIVISIONS, lambda x: _without_trap(x, claims)))
            return anchor, check
    return None


def _holds(kind: ClaimKind, value: Expr, length: Expr | None) -> Expr:
    if kind in (ClaimKind.DIVISOR, ClaimKind.REQUIRED):
        return tirx.NE(value, index(0))
    lowest, highest = limits("int32")
    if kind is ClaimKind.INT32:
        return tirx.And(value >= lowest, value <= highest)
    return tirx.And(value >= 0, value < length)


def _without_lets(claim: Claim, frames: Sequence[Frame]) -> tuple[Expr, Expr, list[Loop | Guard]]:
    """The claim's value and length, and its loops and guards, with the lets written out."""
    values: dict[IrNode, Expr] = {}

    def written_out(root: IrNode) -> IrNode:
        def value(node: IrNode) -> IrNode:
            is_element = isinstance(node, ir.TensorLoad)
            return (
                node if is_buffer(node) else values.get(node.source if is_element else node, node)
            )

        return tvm_ffi.structural_map(root, ((ir.Var, ir.TensorLoad), value))

    around: list[Loop | Guard] = []
    for frame in frames:
        if isinstance(frame, Let):
            values[frame.var] = written_out(frame.value).astype(dtype_of(frame.var))
        elif isinstance(frame, Guard):
            around.append(Guard(written_out(frame.condition)))
        elif isinstance(frame, Loop):
            around.append(Loop(*written_out(_parts(frame))))
    return written_out(claim.value), written_out(claim.length), around


def _parts(frame: Loop | Guard) -> list[Expr]:
    if isinstance(frame, Guard):
        return [frame.condition]
    return [frame.var, frame.extent, frame.start, frame.step]


def _without_trap(division: IrNode, claims: Claims) -> Expr:
    """The division, but by 1 in place of 0. For code that TVM may move ahead of a check."""
    divisor = division.b
    if not is_integer(divisor) or (isinstance(divisor, tirx.IntImm) and divisor.value):
        return division
    # LLVM takes seconds over loops of divisions whose signs it must test.
    if claims.ranges.sizes.imply(claims.ranges.value(divisor, Scope())):
        return type(division)(division.a, tirx.max(divisor, tirx.const(1, dtype_of(divisor))))
    is_zero = tirx.EQ(divisor, tirx.const(0, dtype_of(divisor)))
    return type(division)(division.a, divisor + is_zero.astype(dtype_of(divisor)))


def _inside(frame: Loop | Guard, body: Stmt) -> Stmt:
    if isinstance(frame, Guard):
        return tirx.IfThenElse(frame.condition, body, None)
    if not any(frame.var.same_as(var) for var in find(body, ir.Var)):
        return folded(tirx.IfThenElse(wide(frame.extent) > 0, body, None))
    fresh = ir.Var(frame.var.name, frame.var.ty)
    body = tvm_ffi.structural_map(body, (ir.Var, lambda v: fresh if v.same_as(frame.var) else v))
    return tirx.For(fresh, frame.start, frame.extent, tirx.ForKind.SERIAL, body, step=frame.step)


def _as_block(checks: Stmt) -> Stmt:
    """A block that declares what it reads, so that a schedule keeps it after the writer."""
    reads = [
        tirx.BufferRegion(
            buffer, [ir.Range(tirx.const(0, dtype_of(n)), n) for n in buffer.ty.shape]
        )
        for buffer in buffers_in(checks)
    ]
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], reads, [], "check", checks))
