"""What must hold of a function's integers if it is to run safely, and isn't proved to."""

import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.arithmetic.requirements import is_required
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.dtypes import lanes_of, limits
from dlhub._compiler.tir.expressions import (
    COMPARISONS,
    DIVISIONS,
    SUMS_AND_PRODUCTS,
    constant,
    distinct,
    product,
    same,
    wide,
)
from dlhub._compiler.tir.nodes import (
    buffers_in,
    children,
    dtype_of,
    find,
    is_buffer,
    is_integer,
    operation,
    sizes_in,
    structural_key,
    thread_of,
)
from dlhub._compiler.tir.scopes import Frame, Guard, Let, Loop, Scope, operands, statements
from dlhub._compiler.tir.views import Views

# A sum that wrapped around is right again if the final index fits, unless one of these saw it.
_NEED_EXACT_OPERANDS = (*DIVISIONS, *COMPARISONS, tirx.Min, tirx.Max, tirx.RShift, tirx.Cast)
_LARGEST_SCALAR = 2**31  # arithmetic on a larger one may wrap around even in 64 bits


class ClaimKind(enum.Enum):
    INDEX = enum.auto()  # it is from 0 to below `length`
    DIVISOR = enum.auto()  # it is not 0
    INT32 = enum.auto()  # it fits
    REQUIRED = enum.auto()  # it is not 0: the program says so, in the words of `subject`


class _Role(enum.Enum):
    """What an expression is for, which says whether its int32 arithmetic may wrap around."""

    DATA = enum.auto()  # it may
    INDEX = enum.auto()  # it must not, and can be wide
    FIXED = enum.auto()  # it must not, and TVM's passes rely on its form


@dataclass(frozen=True, eq=False)
class Claim:
    """A condition on `value`, wherever `scope` evaluates it."""

    kind: ClaimKind
    value: Expr
    scope: Scope
    sufficient: Expr  # a condition on the sizes that implies it
    length: Expr | None = None
    subject: str = ""  # what is indexed
    user: Expr | None = None  # the operation that takes the value, if it may be rewritten
    site: IrNode = None  # the load, store or operation that must not run unless it holds


class Claims:
    """The doubtful claims of `function`, in the order in which it evaluates their values."""

    def __init__(self, function: tirx.PrimFunc, *, sizes: bool, repeats: bool = False) -> None:
        """Without `sizes` it has only the claims about data. With `repeats` it has every site's."""
        self.function, self._sizes, self._repeats = function, sizes, repeats
        self.doubtful: list[Claim] = []
        self.distinct: list[Claim] = []  # those that no earlier one implies
        buffers = [p for p in function.params if is_buffer(p)]
        # A buffer's layout may name variables that TVM has since replaced everywhere else.
        given = [[b.ty.shape, b.ty.strides, b.ty.elem_offset] for b in buffers]
        self.parameters = list(dict.fromkeys([*find(given, ir.Var), *function.params]))
        arrays = {*buffers, *sizes_in(buffers)}
        self._scalars = [v for v in self.parameters if v not in arrays and dtype_of(v) == "int64"]
        self.views = Views(function.body)
        self._written = self.views.changed_by(function.body)
        unchanged = set(buffers_in(function)) - self._written
        # A size such as `n - 2` may be negative, where a model allocates the array.
        bare = [size for size in sizes_in(buffers) if isinstance(size, ir.Var)]
        self.ranges = Ranges(bare, fixed=set(self.parameters), unchanged=unchanged)
        self.choices: dict[Frame, Expr] = {}  # the `Select`, `and` or `or` of each such guard
        self._seen: dict[object, list[Scope]] = {}
        self._not_in_an_index: dict[Expr, Scope] = {}  # where each such name is defined
        for statement, scope in statements(function.body):
            self._statement(statement, scope)

    def _statement(self, node: Stmt, scope: Scope) -> None:
        match node:
            case tirx.BufferStore():
                self._named(node.buffer, node.value, scope)
                self._expression(node.indices, scope, _Role.INDEX)
                self._access(node, node.buffer, node.indices, scope)
            case tirx.Bind():
                self._named(node.var, node.value, scope)
            case tirx.For() | tirx.AttrStmt() if isinstance(node, tirx.For) or thread_of(node):
                self._expression(operands(node), scope, _Role.FIXED)
                self._exact(operands(node)[-1], scope)
            case tirx.IfThenElse():
                self._condition(node.condition, scope)
            case s_tir.SBlockRealize():
                self._expression(node.predicate, scope, _Role.FIXED)
                inner = scope if constant(node.predicate) else scope.within(Guard(node.predicate))
                self._expression(node.iter_values, inner, _Role.FIXED)
            case s_tir.SBlock():
                for buffer in node.alloc_buffers:
                    self._allocation(buffer, scope)
                self._expression(operands(node), scope)
            case tirx.AllocBuffer():
                self._allocation(node.buffer, scope)
            case tirx.Evaluate() | tirx.AssertStmt() | tirx.Return():
                self._expression(node, scope)

    def _named(self, name: Expr, value: Expr, scope: Scope) -> None:
        self._expression(value, scope)
        self._not_in_an_index[name] = scope

    def _allocation(self, buffer: Buffer, scope: Scope) -> None:
        shape = list(buffer.ty.shape)
        self._expression(shape, scope)
        dynamic = [size for size in shape if not isinstance(size, tirx.IntImm)]
        if "int32" in map(dtype_of, dynamic) or {*map(dtype_of, shape)} == {"int32"}:
            count = product(map(wide, shape))
            self._claim(ClaimKind.INT32, count, scope, subject=f"the size of {buffer.name}")

    def _expression(self, root: IrNode, scope: Scope, role: _Role = _Role.DATA) -> None:
        def visit(node: IrNode) -> tvm_ffi.WalkResult:
            name = operation(node)
            if isinstance(node, ir.TensorLoad | ir.Var):
                self._variable(node, scope, role)
            elif name == "address_of" and isinstance(node.args[0], ir.TensorLoad):
                self._expression(node.args[0].indices, scope, _Role.INDEX)
            elif is_required(node):
                message, condition = node.args
                self._expression(condition, scope)
                holds = condition.astype("int32")
                self._claim(ClaimKind.REQUIRED, holds, scope, subject=message.value, site=node)
            elif name == "if_then_else":
                self._choice(node.args, None, scope, role)
            elif isinstance(node, tirx.Select) and is_integer(node.condition):
                self._choice(children(node), node, scope, role)
            elif isinstance(node, tirx.And) and is_integer(node):
                self._choice((node.a, node.b, None), node, scope, role)
            elif isinstance(node, tirx.Or) and is_integer(node):
                self._choice((node.a, None, node.b), node, scope, role)
            elif isinstance(node, tirx.Let):
                self._named(node.var, node.value, scope)
                self._expression(node.body, scope.within(Let(node.var, node.value)), role)
            elif isinstance(node, _NEED_EXACT_OPERANDS):
                self._operation(node, scope, role)
            else:
                return tvm_ffi.WalkResult.ADVANCE
            return tvm_ffi.WalkResult.SKIP

        kinds = (ir.TensorLoad, ir.Call, ir.Var, tirx.Select, tirx.And, tirx.Or, tirx.Let)
        kinds += DIVISIONS if role is _Role.DATA else _NEED_EXACT_OPERANDS
        tvm_ffi.structural_walk(root, (kinds, visit), order="pre")

    def _variable(self, node: IrNode, scope: Scope, role: _Role) -> None:
        if isinstance(let := scope.definition(node), Let):
            if role is not _Role.DATA and let.var in self._not_in_an_index:
                self._expression(let.value, self._not_in_an_index.pop(let.var), _Role.INDEX)
        elif isinstance(node, ir.TensorLoad):
            self._expression(node.indices, scope, _Role.INDEX)
            self._access(node, node.source, node.indices, scope)

    def _operation(self, node: IrNode, scope: Scope, role: _Role) -> None:
        self._expression(children(node), scope, role)
        for operand in children(node) if role is not _Role.DATA else ():
            self._exact(operand, scope, node if role is _Role.INDEX else None)
        is_division = isinstance(node, DIVISIONS) and re.match("u?int", dtype_of(node))
        for divisor in _lanes(node.b) if is_division else ():
            if not isinstance(divisor, tirx.IntImm) or divisor.value == 0:
                self._claim(ClaimKind.DIVISOR, divisor, scope, site=node)

    def _choice(self, parts: Sequence[Expr], eager: Expr | None, scope: Scope, role: _Role) -> None:
        """`eager` is the choice itself, if it evaluates all its parts."""
        condition, *branches = parts
        self._condition(condition, scope)
        sides = scope.sides(condition, protects=eager is None)
        for branch, inner in zip(branches, sides, strict=True):
            if eager is not None:
                self.choices[inner.frames[-1]] = eager
            self._expression(branch, inner, role)

    def _condition(self, condition: Expr, scope: Scope) -> None:
        role = _Role.DATA if _is_data(condition, scope) else _Role.INDEX
        self._expression(condition, scope, role)

    def _access(self, site: IrNode, buffer: Buffer, indices: Sequence[Expr], scope: Scope) -> None:
        for last in _lanes(indices[-1]) if indices else [None]:
            scalars = [*list(indices)[:-1], last][: len(indices)]
            for position, length, subject in self._bounds(*self.views.element(buffer, scalars)):
                self._claim(ClaimKind.INDEX, position, scope, length, subject, site=site)

    def _bounds(self, buffer: Buffer, indices: Sequence[Expr]) -> Iterator[tuple[Expr, Expr, str]]:
        """Each integer that must be below a length, with that length and what it is of."""
        if buffer not in self.views.reshapes:
            for axis, (position, length) in enumerate(zip(indices, buffer.ty.shape, strict=True)):
                yield position, wide(length), f"{buffer.name} along axis {axis}"
            return
        owner = buffer
        while owner in self.views.reshapes:
            owner = self.views.reshapes[owner]
        # The memory of any other is not known to end anywhere.
        if not owner.ty.strides and owner not in self.views.regions:
            length = product(map(wide, owner.ty.shape))
            if _bits(owner) != _bits(buffer):
                length = length * _bits(owner) // _bits(buffer)
            yield self.views.offset(buffer, indices), length, f"{owner.name}, seen as {buffer.name}"

    def _exact(self, value: Expr, scope: Scope, user: Expr | None = None) -> None:
        if isinstance(definition := scope.definition(value), Let):
            self._exact(definition.value, scope)
        elif isinstance(value, SUMS_AND_PRODUCTS) and dtype_of(value) == "int32":
            self._claim(ClaimKind.INT32, value, scope, subject=str(value), user=user, site=user)

    def _claim(
        self,
        kind: ClaimKind,
        value: Expr,
        scope: Scope,
        length: Expr | None = None,
        subject: str = "",
        user: Expr | None = None,
        site: IrNode = None,
    ) -> None:
        key = structural_key([kind.name, value, length])
        earlier = self._seen.setdefault(key, [])
        is_new = not any(self._covers(each, scope, value) for each in earlier)
        is_wanted = self._sizes or _is_data(value, scope)
        if not (is_wanted and (is_new or self._repeats or user is not None)):
            return
        earlier.append(scope)
        sufficient = self._sufficient(kind, value, length, scope)
        claim = Claim(kind, value, scope, sufficient, length, subject, user, site)
        if not constant(sufficient):
            self.doubtful.append(claim)
            self.distinct += [claim] * is_new
        elif not self.choices.keys().isdisjoint(scope.frames):
            # If it rests on a condition that is evaluated alongside it, that must be repaired.
            bare = Scope(tuple(frame for frame in scope.frames if frame not in self.choices))
            if not constant(self._sufficient(kind, value, length, bare)):
                self.doubtful.append(replace(claim, user=None))

    def _covers(self, earlier: Scope, scope: Scope, value: Expr) -> bool:
        """Whether the same claim, made earlier, has been checked whenever `scope` is reached."""
        if earlier.frames != scope.frames[: len(earlier.frames)]:
            return False
        is_same_statement = earlier.anchors[-1][0].same_as(scope.anchors[-1][0])
        return is_same_statement or self._written.isdisjoint(buffers_in(value))

    def _sufficient(self, kind: ClaimKind, value: Expr, length: Expr, scope: Scope) -> Expr:
        if kind is ClaimKind.INDEX and _runs_along(value, length, scope):
            return tirx.const(True, "bool")
        own, (least, most) = self.ranges.value(value, scope), limits("int32")
        goals = [own - least, most - own] if kind is ClaimKind.INT32 else [own - 1]
        if kind is ClaimKind.INDEX:
            goals = [own, self.ranges.value(length, scope) - 1 - own]
        sources = scope.sources([value, length])
        # A frame that rests on another scalar is left out, since that one may be of any size.
        others = set(self._scalars) - sources
        frames = (f for f in scope.frames if not others or others.isdisjoint(_sources(f, scope)))
        facts = self.ranges.facts(scope, frames)
        parts = [facts.sufficient(goal) for goal in goals]
        for scalar in (each for each in self._scalars if each in sources):
            parts += [scalar > -_LARGEST_SCALAR, scalar < _LARGEST_SCALAR]
        return tirx.all(tirx.const(True, "bool"), *distinct(parts))


def _is_data(value: Expr, scope: Scope) -> bool:
    """Whether it depends on the contents of a buffer."""
    return any(map(is_buffer, scope.sources(value)))


def _sources(frame: Frame, scope: Scope) -> set[Expr]:
    if isinstance(frame, Guard | Loop):
        return scope.sources(frame.condition if isinstance(frame, Guard) else frame.var)
    return set()


def _runs_along(position: Expr, length: Expr, scope: Scope) -> bool:
    """Whether it counts from 0 to `length` in 64 bits, as most indices do."""
    match scope.definition(position):
        case Let(value=value):
            return _runs_along(value, length, scope)
        case Loop(start=tirx.IntImm(value=0), extent=extent) if not buffers_in(extent):
            return same(extent, length)
    return False


def _lanes(value: IrNode) -> Iterator[Expr]:
    """The scalars of a vector, or only its ends if the others lie between them."""
    lanes = lanes_of(dtype_of(value))
    if lanes == 1:
        yield value
    elif isinstance(value, tirx.Broadcast):
        yield value.value
    elif isinstance(value, tirx.Ramp) and is_integer(value.base):
        yield from (value.base, value.base + value.stride * (lanes - 1))
    else:
        yield from (tirx.Shuffle([value], [lane]) for lane in range(lanes))


def _bits(buffer: Buffer) -> int:
    dtype = tvm_ffi.dtype(dtype_of(buffer))
    return int(dtype.bits * dtype.lanes)
