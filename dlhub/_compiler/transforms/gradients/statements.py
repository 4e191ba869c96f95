"""A PrimFunc's stores, each with the loops and conditions around it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.nodes import (
    children,
    dtype_of,
    is_pure,
    is_reduced,
    operation,
    with_children,
)
from dlhub._compiler.transforms.gradients.dataflow import Term
from dlhub._compiler.transforms.gradients.expressions import (
    COMPARISONS,
    INDEX,
    Guard,
    Loops,
    cast,
    conjuncts,
    index,
    is_constant,
    loads,
    rewritten,
    uses,
    variables,
)
from dlhub._compiler.transforms.gradients.linear import linear, simplified
from dlhub._kernels.derivations import NotDerivableError

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
_EXPOSING = ("address_of", "buffer_data")
_MAX_QUOTED = 200


@contextlib.contextmanager
def blaming(statement: object) -> Iterator[None]:
    """Quote the statement in a refusal that has none yet."""
    try:
        yield
    except NotDerivableError as error:
        if statement is not None and not error.statement:
            lines = [line for line in str(statement).splitlines() if not line.startswith("#")]
            # TVM first declares the variables of a statement that it prints alone.
            text = lines[-1] if isinstance(statement, tirx.BufferStore) else _first_use(lines)
            error.statement = text.strip()[:_MAX_QUOTED]
        raise


def _first_use(lines: list[str]) -> str:
    return next((line for line in lines if line and " = T." not in line), lines[-1])


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    term: Term
    statement: Stmt
    block: object = None  # a reduction block's initial store and its update share one


@dataclass(frozen=True, eq=False)
class _Scope:
    loops: Loops = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()
    block: object = None


class Stores:
    """The stores in their order. Every name in them is replaced by its value."""

    def __init__(self, body: Stmt, values: dict[Expr, Expr]) -> None:
        self.found: list[Store] = []
        self._values = dict(values)
        self._stale: set[Expr] = set()  # names for what has been overwritten since
        self._visit(body, _Scope())

    def _visit(self, node: Stmt, scope: _Scope) -> None:
        with blaming(node):
            if isinstance(node, tirx.SeqStmt):
                for each in node.seq:
                    self._visit(each, scope)
            elif isinstance(node, tirx.For):
                self._visit_loop(node, scope)
            elif isinstance(node, s_tir.SBlockRealize):
                self._visit_block(node, scope)
            elif isinstance(node, tirx.IfThenElse):
                self._visit_branches(node, scope)
            elif isinstance(node, tirx.Bind):
                self._values[node.var] = self.resolved(node.value)
            elif isinstance(node, tirx.BufferStore):
                self._visit_store(node, scope)
            elif isinstance(node, tirx.AttrStmt) and node.attr_key.startswith("pragma_"):
                self._visit(node.body, scope)
            elif not _does_nothing(node):
                raise NotDerivableError("it is neither a loop, a branch nor a store")

    def _visit_loop(self, loop: Stmt, scope: _Scope) -> None:
        start, extent = (simplified(widened(self.resolved(e))) for e in (loop.min, loop.extent))
        if loop.step is not None:
            step = widened(self.resolved(loop.step))
            extent = (extent + step - 1) // step
        form = None if loads(extent) else linear(extent, scope.loops)
        if form is None or any(each.factors for each in form.terms.values()):
            raise NotDerivableError("the length of the loop is not fixed by the sizes")
        turn = ir.Var(loop.loop_var.name, INDEX)
        value = start + (turn if loop.step is None else turn * step)
        self._values[loop.loop_var] = cast(value, dtype_of(loop.loop_var))
        # A triangle is a box with a guard.
        guards = (*scope.guards, Guard(turn < extent)) if form.terms else scope.guards
        loops = scope.loops | {turn: form.bounds(scope.loops)[1]}
        self._visit(loop.body, replace(scope, loops=loops, guards=guards))

    def _visit_block(self, realize: Stmt, scope: _Scope) -> None:
        block = realize.block
        if block.match_buffers:
            raise NotDerivableError(f"the block {block.name_hint} gives a buffer another name")
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            self._values[axis.var] = cast(self.resolved(value), dtype_of(axis.var))
        if not is_constant(realize.predicate, 1):
            guards = map(Guard, conjuncts(self.resolved(realize.predicate)))
            scope = replace(scope, guards=(*scope.guards, *guards))
        if block.init is not None:
            scope = replace(scope, block=object())
            reducing = variables(*(self._values[a.var] for a in block.iter_vars if is_reduced(a)))
            spatial = variables(
                *(self._values[a.var] for a in block.iter_vars if not is_reduced(a))
            )
            inner = (reducing.keys() - spatial.keys()) & scope.loops.keys()
            loops = {loop: extent for loop, extent in scope.loops.items() if loop not in inner}
            outer = (guard for guard in scope.guards if not uses([guard.condition], inner))
            self._visit(block.init, replace(scope, loops=loops, guards=tuple(outer)))
        self._visit(block.body, scope)

    def _visit_branches(self, node: Stmt, scope: _Scope) -> None:
        condition = self.resolved(node.condition)
        first = len(self.found)
        for test, body in ((condition, node.then_case), (tirx.Not(condition), node.else_case)):
            if body is not None:
                self._visit(body, replace(scope, guards=(*scope.guards, Guard(test))))
        if {load.source for load in loads(condition)} & {s.buffer for s in self.found[first:-1]}:
            raise NotDerivableError("its branches change what its condition reads")

    def _visit_store(self, node: Stmt, scope: _Scope) -> None:
        indices = tuple(widened(self.resolved(each)) for each in node.indices)
        term = Term(scope.loops, indices, self.resolved(node.value), scope.guards)
        self.found.append(Store(node.buffer, term, node, scope.block))
        for name, value in self._values.items():
            if any(load.source.same_as(node.buffer) for load in loads(value)):
                self._stale.add(name)

    def resolved(self, root: Expr) -> Expr:
        """`root` in terms of the loops and the parameters, with its index arithmetic in int64."""
        return rewritten(root, self._replacement)

    def _replacement(self, node: Expr) -> Expr | None:
        if isinstance(node, ir.Var):
            if node in self._stale:
                raise NotDerivableError(f"what {node.name} was read from has changed since")
            return self._values.get(node)
        if isinstance(node, tirx.Let):
            self._values[node.var] = self.resolved(node.value)
            return self.resolved(node.body)
        if operation(node) == "likely":
            return self.resolved(node.args[0])
        if isinstance(node, ir.Call) and (not is_pure(node) or operation(node) in _EXPOSING):
            raise NotDerivableError("it calls a function that may do anything")
        if "x" in dtype_of(node):
            raise NotDerivableError("it computes on vectors")
        is_test = isinstance(node, COMPARISONS) and dtype_of(node.a).startswith("int")
        if is_test or isinstance(node, ir.TensorLoad):
            return with_children(node, [widened(self.resolved(each)) for each in children(node)])
        return None


def widened(node: Expr) -> Expr:
    """An integer as int64. Sizes and loops are so already, and only cast to the author's type."""
    if isinstance(node, tirx.IntImm):
        return index(node.value)
    if dtype_of(node) in ("int32", INDEX):
        if isinstance(node, tirx.Cast) and dtype_of(node.value) in ("int32", INDEX):
            if dtype_of(node) == INDEX or not loads(node):
                return widened(node.value)
        elif isinstance(node, _ARITHMETIC):
            return type(node)(widened(node.a), widened(node.b))
        elif isinstance(node, tirx.Select) or operation(node) == "if_then_else":
            condition, *branches = children(node)
            return with_children(node, [condition, *map(widened, branches)])
    return node if dtype_of(node) == INDEX else tirx.Cast(INDEX, node)


def _does_nothing(node: Stmt) -> bool:
    if isinstance(node, tirx.Evaluate):
        return isinstance(node.value, tirx.IntImm)
    return isinstance(node, tirx.AllocBuffer | tirx.AssertStmt)
