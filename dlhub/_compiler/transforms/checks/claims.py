"""What must hold of a function's integers if it is to run safely, and isn't proved to."""

import enum
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.nodes import (
    assigned_once,
    buffers_in,
    dtype_of,
    find,
    is_buffer,
    jumps,
    operation,
    structural_key,
    thread_of,
)
from dlhub._compiler.transforms.checks.context import Context, Guard, Let, Loop
from dlhub._compiler.transforms.checks.integers import (
    COMPARISONS,
    DIVISIONS,
    SUMS_AND_PRODUCTS,
    int64,
    is_integer,
    limits,
    widened,
)
from dlhub._compiler.transforms.checks.intervals import Intervals

# A sum that wrapped around is right again if the final index fits, unless one of these saw it.
_NEED_EXACT_OPERANDS = (*DIVISIONS, *COMPARISONS, tirx.Min, tirx.Max, tirx.RShift, tirx.Cast)


class Kind(enum.Enum):
    INDEX = enum.auto()  # it is from 0 to below `length`
    DIVISOR = enum.auto()  # it is not 0
    INT32 = enum.auto()  # it fits


class _Role(enum.Enum):
    """What an expression is for, which says whether its int32 arithmetic may wrap around."""

    DATA = enum.auto()  # it may
    INDEX = enum.auto()  # it must not, and can be widened
    FIXED = enum.auto()  # it must not, and TVM's passes rely on its form


@dataclass(frozen=True, eq=False)
class Claim:
    """A condition on `value`, wherever `context` evaluates it."""

    kind: Kind
    value: Expr
    context: Context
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
        self.sizes = {n for b in buffers for n in b.ty.shape if isinstance(n, ir.Var)}
        # A buffer's layout may name variables that TVM has since replaced everywhere else.
        given = [[b.ty.shape, b.ty.strides, b.ty.elem_offset] for b in buffers]
        self.parameters = list(dict.fromkeys([*find(given, ir.Var), *function.params]))
        self._scalars = {v for v in self.parameters if not is_buffer(v)} - self.sizes
        self._analyzer = tvm.sym.Analyzer()
        for size in self.sizes:
            self._analyzer.update(size, tvm.sym.ConstIntBound(0, limits(dtype_of(size))[1]))
        self._constants = assigned_once(function.body)
        self._matches = {m.buffer: m.source for m in find(function.body, s_tir.MatchBufferRegion)}
        self._views = {
            node.buffer: node.data.args[0]
            for node in find(function.body, tirx.DeclBuffer)
            if operation(node.data) == "buffer_data"
        }
        self._written = self.changed_by(function.body)
        self._seen: dict[object, list[Context]] = {}
        self._not_in_an_index: dict[Let, Context] = {}
        self._statement(function.body, Context())

    def changed_by(self, statement: Stmt) -> set[Buffer]:
        """The buffers that it may write or that it declares, and all that share their memory."""
        calls = [call for call in find(statement, ir.Call) if operation(call) == "address_of"]
        passed = [a for call in find(statement, ir.Call) for a in call.args if is_buffer(a)]
        viewed = [
            node.data.args[0] for node in find(statement, tirx.DeclBuffer) if self._is_view(node)
        ]
        for source in viewed:  # to be viewed is not to be written
            del passed[next(i for i, each in enumerate(passed) if each.same_as(source))]
        changed = [store.buffer for store in find(statement, tirx.BufferStore)]
        changed += [*passed, *buffers_in([calls, find(statement, tirx.TilePrimitiveCall)])]
        owners = set(map(self._owner, changed))
        shared = {view for view in (*self._matches, *self._views) if self._owner(view) in owners}
        declarations = find(statement, tirx.AllocBuffer, tirx.DeclBuffer, s_tir.MatchBufferRegion)
        allocated = [b for block in find(statement, s_tir.SBlock) for b in block.alloc_buffers]
        return owners | shared | {node.buffer for node in declarations} | set(allocated)

    def _is_view(self, declaration: IrNode) -> bool:
        return declaration.buffer in self._views

    def _owner(self, buffer: Buffer) -> Buffer:
        if buffer in self._matches:
            return self._owner(self._matches[buffer].source)
        return self._owner(self._views[buffer]) if buffer in self._views else buffer

    def _statement(self, node: IrNode, outer: Context) -> Context:
        """Gives the context of the statement after it."""
        if node is None:
            return outer
        context = outer.at(node)
        match node:
            case tirx.SeqStmt():
                for part in node.seq:
                    context = self._statement(part, context)
                    context = context.unanchored() if jumps(part) else context
            case tirx.BufferStore():
                self._expression(node.value, context)
                self._expression(node.indices, context, _Role.INDEX)
                self._access(node, node.buffer, node.indices, context)
                if node.buffer in self._constants:
                    return outer.within(self._let(node.buffer, node.value, context))
            case tirx.Bind():
                self._expression(node.value, context)
                return outer.within(self._let(node.var, node.value, context))
            case tirx.For():
                self._loop(
                    Loop(node.loop_var, node.min, node.extent, node.step), node.body, context
                )
            case tirx.AttrStmt() if thread_of(node):
                start = tirx.const(0, dtype_of(node.value))
                self._loop(Loop(node.node.var, start, node.value), node.body, context)
            case tirx.AttrStmt():
                self._statement(node.body, context)
            case tirx.While():
                self._statement(node.body, context.within(Guard(node.condition)).unanchored())
            case tirx.IfThenElse():
                self._condition(node.condition, context)
                self._statement(node.then_case, context.within(Guard(node.condition)))
                self._statement(node.else_case, context.within(Guard(tirx.Not(node.condition))))
            case s_tir.SBlockRealize():
                self._block(node, context)
            case tirx.AllocBuffer():
                self._allocation(node.buffer, context)
            case tirx.Evaluate() | tirx.AssertStmt() | tirx.Return():
                self._expression(node, context)
        return outer

    def _loop(self, loop: Loop, body: Stmt, context: Context) -> None:
        self._expression([loop.start, loop.extent], context, _Role.FIXED)
        self._exact(loop.extent, context)
        inner = context.within(loop)
        self._statement(body, inner.unanchored() if jumps(body) else inner)

    def _block(self, node: IrNode, context: Context) -> None:
        block = node.block
        if not isinstance(node.predicate, tirx.IntImm) or not node.predicate.value:
            self._expression(node.predicate, context, _Role.FIXED)
            context = context.within(Guard(node.predicate))
        self._expression(node.iter_values, context, _Role.FIXED)
        for axis, value in zip(block.iter_vars, node.iter_values, strict=True):
            context = context.within(Let(axis.var, value))
        for buffer in block.alloc_buffers:
            self._allocation(buffer, context)
        for match in block.match_buffers:
            spans = match.source.region
            self._expression([span.min for span in spans], context)
            for size, span in zip(reversed(match.buffer.ty.shape), reversed(spans), strict=False):
                if isinstance(size, ir.Var) and size not in {*self.parameters}:
                    context = context.within(Let(size, span.extent))
        self._statement(block.init, context)
        self._statement(block.body, context)

    def _allocation(self, buffer: Buffer, context: Context) -> None:
        shape = list(buffer.ty.shape)
        self._expression(shape, context)
        dynamic = [size for size in shape if not isinstance(size, tirx.IntImm)]
        if "int32" in map(dtype_of, dynamic) or {*map(dtype_of, shape)} == {"int32"}:
            count = math.prod(map(widened, shape), start=int64(1))
            self._claim(Kind.INT32, count, context, subject=f"the size of {buffer.name}")

    def _expression(self, root: IrNode, context: Context, role: _Role = _Role.DATA) -> None:
        def visit(node: IrNode) -> tvm_ffi.WalkResult:
            name = operation(node)
            if isinstance(node, ir.TensorLoad | ir.Var):
                self._variable(node, context, role)
            elif name == "address_of" and isinstance(node.args[0], ir.TensorLoad):
                self._expression(node.args[0].indices, context, _Role.INDEX)
            elif name == "if_then_else":
                self._choice(node.args, None, context, role)
            elif isinstance(node, tirx.Select) and is_integer(node.condition):
                parts = (node.condition, node.true_value, node.false_value)
                self._choice(parts, node, context, role)
            elif isinstance(node, tirx.And) and is_integer(node):
                self._choice((node.a, node.b, None), node, context, role)
            elif isinstance(node, tirx.Or) and is_integer(node):
                self._choice((node.a, None, node.b), node, context, role)
            elif isinstance(node, tirx.Let):
                self._expression(node.value, context)
                let = self._let(node.var, node.value, context)
                self._expression(node.body, context.within(let), role)
            elif isinstance(node, _NEED_EXACT_OPERANDS):
                self._operation(node, context, role)
            else:
                return tvm_ffi.WalkResult.ADVANCE
            return tvm_ffi.WalkResult.SKIP

        kinds = (ir.TensorLoad, ir.Call, ir.Var, tirx.Select, tirx.And, tirx.Or, tirx.Let)
        kinds += DIVISIONS if role is _Role.DATA else _NEED_EXACT_OPERANDS
        tvm_ffi.structural_walk(root, (kinds, visit), order="pre")

    def _variable(self, node: IrNode, context: Context, role: _Role) -> None:
        if isinstance(let := context.definition(node), Let):
            if role is not _Role.DATA and let in self._not_in_an_index:
                self._expression(let.value, self._not_in_an_index.pop(let), _Role.INDEX)
        elif isinstance(node, ir.TensorLoad):
            self._expression(node.indices, context, _Role.INDEX)
            self._access(node, node.source, node.indices, context)

    def _let(self, var: ir.Var, value: Expr, context: Context) -> Let:
        let = Let(var, value)
        self._not_in_an_index[let] = context
        return let

    def _operation(self, node: IrNode, context: Context, role: _Role) -> None:
        operands = [node.value] if isinstance(node, tirx.Cast) else [node.a, node.b]
        self._expression(operands, context, role)
        for operand in operands if role is not _Role.DATA else ():
            self._exact(operand, context, node if role is _Role.INDEX else None)
        is_division = isinstance(node, DIVISIONS) and re.match("u?int", dtype_of(node))
        for divisor in _lanes(node.b) if is_division else ():
            if not isinstance(divisor, tirx.IntImm) or divisor.value == 0:
                self._claim(Kind.DIVISOR, divisor, context, site=node)

    def _choice(
        self, parts: Sequence[Expr], eager: Expr | None, context: Context, role: _Role
    ) -> None:
        condition, if_true, if_false = parts
        self._condition(condition, context)
        self._expression(if_true, context.within(Guard(condition, eager)), role)
        self._expression(if_false, context.within(Guard(tirx.Not(condition), eager)), role)

    def _condition(self, condition: Expr, context: Context) -> None:
        is_data = self.is_loaded(condition, context)
        self._expression(condition, context, _Role.DATA if is_data else _Role.INDEX)

    def _access(
        self, site: IrNode, buffer: Buffer, indices: Sequence[Expr], context: Context
    ) -> None:
        if buffer in self._matches:
            source = self._matches[buffer]
            padded = [int64(0)] * (len(source.region) - len(indices)) + list(indices)
            for last in _lanes(padded[-1]) if padded else ():
                pairs = zip(source.region, [*padded[:-1], last], strict=True)
                self._access(
                    site, source.source, [widened(s.min) + widened(i) for s, i in pairs], context
                )
        elif buffer in self._views:
            self._access_through_view(site, buffer, indices, context)
        else:
            for axis, (index, length) in enumerate(zip(indices, buffer.ty.shape, strict=True)):
                subject = f"{buffer.name} along axis {axis}"
                for lane in _lanes(index):
                    self._claim(Kind.INDEX, lane, context, widened(length), subject, site=site)

    def _access_through_view(
        self, site: IrNode, view: Buffer, indices: Sequence[Expr], context: Context
    ) -> None:
        owner = self._views[view]
        while owner in self._views:
            owner = self._views[owner]
        if owner.ty.strides or owner in self._matches:  # its memory is not known to end anywhere
            return
        shape = list(map(widened, view.ty.shape))
        packed = [math.prod(shape[axis + 1 :], start=int64(1)) for axis in range(len(shape))]
        strides = list(map(widened, view.ty.strides)) or packed
        length = math.prod(map(widened, owner.ty.shape), start=int64(1))
        if _bits(owner) != _bits(view):
            length = length * _bits(owner) // _bits(view)
        for last in _lanes(indices[-1]) if indices else [None]:
            steps = zip([*list(indices)[:-1], last], strides, strict=False)
            place = sum((widened(i) * stride for i, stride in steps), widened(view.ty.elem_offset))
            self._claim(
                Kind.INDEX, place, context, length, f"{owner.name}, seen as {view.name}", site=site
            )

    def _exact(self, value: Expr, context: Context, user: Expr | None = None) -> None:
        if isinstance(definition := context.definition(value), Let):
            self._exact(definition.value, context)
        elif isinstance(value, SUMS_AND_PRODUCTS) and dtype_of(value) == "int32":
            self._claim(Kind.INT32, value, context, subject=str(value), user=user, site=user)

    def _claim(
        self,
        kind: Kind,
        value: Expr,
        context: Context,
        length: Expr | None = None,
        subject: str = "",
        user: Expr | None = None,
        site: IrNode = None,
    ) -> None:
        key = structural_key([kind.name, value, length])
        earlier = self._seen.setdefault(key, [])
        is_new = not any(self._covers(each, context, value) for each in earlier)
        is_wanted = self._sizes or self.is_loaded(value, context)
        if not (is_wanted and (is_new or self._repeats or user is not None)):
            return
        earlier.append(context)
        sufficient = self._sufficient(kind, value, length, context)
        claim = Claim(kind, value, context, sufficient, length, subject, user, site)
        if not _is_true(sufficient):
            self.doubtful.append(claim)
            self.distinct += [claim] * is_new
        elif any(isinstance(frame, Guard) and frame.eager is not None for frame in context.frames):
            # If it rests on a condition that is evaluated alongside it, that must be repaired.
            frames = tuple(f for f in context.frames if getattr(f, "eager", None) is None)
            if not _is_true(self._sufficient(kind, value, length, Context(frames))):
                self.doubtful.append(replace(claim, user=None))

    def _covers(self, earlier: Context, context: Context, value: Expr) -> bool:
        """Whether the same claim, made earlier, has been checked whenever `context` is reached."""
        if earlier.frames != context.frames[: len(earlier.frames)]:
            return False
        is_same_statement = earlier.anchors[-1][0].same_as(context.anchors[-1][0])
        return is_same_statement or self._written.isdisjoint(buffers_in(value))

    def _sufficient(self, kind: Kind, value: Expr, length: Expr, context: Context) -> Expr:
        if kind is Kind.INDEX and _runs_along(value, length, context):
            return tirx.const(True, "bool")
        intervals = Intervals(context, self.sizes, self._scalars, self._written)
        (low, high), (least, most) = intervals(value), limits("int32")
        orders: list[tuple[Expr, Expr]]
        orders = [(1, low)] if kind is Kind.DIVISOR else [(least, low), (high, most)]
        if kind is Kind.INDEX:
            orders = [(0, low), (high, intervals(length - 1).low)]
        if any(end is None for order in orders for end in order):
            return tirx.const(False, "bool")
        ends = [tirx.LE(int64(lesser), int64(greater)) for lesser, greater in orders]
        parts = [self._analyzer.simplify(part) for part in (*intervals.assumptions, *ends)]
        doubts = {structural_key(part): part for part in parts if not _is_true(part)}
        return tirx.all(tirx.const(True, "bool"), *doubts.values())

    def is_natural(self, value: Expr) -> bool:
        """Whether the sizes alone keep it from being negative."""
        return bool(self._analyzer.const_int_bound(value).min_value >= 0)

    def is_loaded(self, value: Expr, context: Context) -> bool:
        """Whether it depends on the contents of a buffer."""
        for var in find(value, ir.Var):
            match context.definition(var):
                case Let(value=source):
                    is_loaded = self.is_loaded(source, context)
                case Loop(start=start, extent=extent):
                    is_loaded = self.is_loaded([start, extent], context)
                case _:
                    is_loaded = is_buffer(var)
            if is_loaded:
                return True
        return False


def _runs_along(index: Expr, length: Expr, context: Context) -> bool:
    """Whether it counts from 0 to `length` in 64 bits, as most indices do."""
    match context.definition(index):
        case Let(value=value):
            return _runs_along(value, length, context)
        case Loop(start=tirx.IntImm(value=0), extent=extent) if not buffers_in(extent):
            return bool(tvm_ffi.structural_equal(extent, length))
    return False


def _is_true(condition: Expr) -> bool:
    return isinstance(condition, tirx.IntImm) and bool(condition.value)


def _lanes(value: IrNode) -> Iterator[Expr]:
    """The scalars of a vector, or only its ends if the others lie between them."""
    lanes = tvm_ffi.dtype(dtype_of(value)).lanes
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
