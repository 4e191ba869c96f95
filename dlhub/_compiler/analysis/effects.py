"""The one analysis of effects: which elements each statement reads and writes, and where."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.polynomials import Poly, Unknown, poly
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.dtypes import element_of, lanes_of
from dlhub._compiler.tir.expressions import constant, same
from dlhub._compiler.tir.nodes import (
    buffers_in,
    dtype_of,
    find,
    is_buffer,
    is_reduced,
    operation,
    sizes_in,
)
from dlhub._compiler.tir.scopes import Loop, Scope, operands, statements
from dlhub._compiler.tir.views import Views

Action: TypeAlias = Literal["read", "write", "escape"]
"""A buffer escapes when other code is given its address."""

_READ_ONLY_MASK = 1


@dataclass(frozen=True, eq=False)
class BufferAccess:
    """One use of a buffer. `indices` is None where it may be any element."""

    action: Action
    buffer: Buffer
    indices: Sequence[Expr] | None
    scope: Scope


def accesses(body: Stmt) -> Iterator[BufferAccess]:
    """All that `body` does to buffers, in order. A vector's lanes are one more loop."""
    for statement, scope in statements(body):
        if not _declares_a_view(statement) and not isinstance(statement, tirx.AllocBuffer):
            yield from _in_expression(operands(statement), scope)
        if isinstance(statement, tirx.BufferStore):
            yield _by_lane("write", statement.buffer, statement.indices, scope)


class Effects:
    """What a function does to its buffer parameters."""

    def __init__(self, function: tirx.PrimFunc) -> None:
        self._positions = {p: i for i, p in enumerate(function.params) if is_buffer(p)}
        self._views = views = Views(function.body)
        # Where an index doesn't survive its cast, the function's checks refuse the call.
        fixed = set(find(function.params, ir.Var))
        self.ranges = Ranges(sizes_in([*self._positions]), fixed=fixed, exact_casts=True)
        self.shapes = {i: tuple(map(self.size, p.ty.shape)) for p, i in self._positions.items()}
        self.accesses: dict[int, list[BufferAccess]] = {position: [] for position in self.shapes}
        for access in accesses(function.body):
            if (position := self._position(access.buffer)) is not None:
                self.accesses[position].append(access)
        reshapes = {v: source for v, source in views.reshapes.items() if v in self.buffers}
        self.reshaped = set(map(self._position, reshapes))  # so they must stay packed
        self.retyped = any(dtype_of(view) != dtype_of(source) for view, source in reshapes.items())
        self.exposed = {
            position
            for position, found in self.accesses.items()
            if any(each.action == "escape" or each.indices is None for each in found)
        }
        blocks = [block for block in find(function.body, s_tir.SBlock) if block.init is not None]
        lengths = [a.dom.extent for block in blocks for a in block.iter_vars if is_reduced(a)]
        # The lengths of the reductions that may be empty.
        self.reduced = [length for length in lengths if self._may_be_zero(self.size(length))]

    def size(self, expression: Expr) -> Poly:
        return self.ranges.value(expression, Scope())

    @property
    def buffers(self) -> set[Buffer]:
        """The buffer parameters, and the buffers that lie inside them."""
        views = (view for view in self._views.buffers if self._position(view) is not None)
        return {*self._positions, *views}

    @property
    def written(self) -> set[int]:
        """The positions of the parameters that it may write."""
        return {i for i, found in self.accesses.items() if any(a.action != "read" for a in found)}

    def place(self, access: BufferAccess) -> tuple[Poly, ...]:
        """The indices in its parameter that an access reaches."""
        owner = self._views.owner(access.buffer)
        shape = self.shapes[self._positions[owner]]
        if access.indices is not None:
            buffer, indices = self._views.element(access.buffer, access.indices)
            if buffer.same_as(owner):
                return tuple(self.ranges.value(each, access.scope) for each in indices)
            if self._views.reshapes[buffer].same_as(owner) and _is_plain_reshape(buffer, owner):
                offset = self.ranges.value(self._views.offset(buffer, indices), access.scope)
                places = [offset // stride for stride in packed_strides(shape)]
                return (*places[:1], *map(operator.mod, places[1:], shape[1:]))
        return tuple(poly(Unknown()) for _ in shape)

    def _position(self, buffer: Buffer) -> int | None:
        return self._positions.get(self._views.owner(buffer))

    def _may_be_zero(self, length: Poly) -> bool:
        return not length.varies and not self.ranges.sizes.imply(length - 1)


def packed_strides(shape: Sequence[Poly]) -> list[Poly]:
    return [math.prod(shape[axis + 1 :], start=poly(1)) for axis in range(len(shape))]


def has_plain_layout(buffer: Buffer) -> bool:
    """Whether its layout, if it has one, is the row-major one that buffers get by default."""
    layout = buffer.ty.layout
    return layout is None or same(layout, tirx.decl_buffer(list(buffer.ty.shape)).ty.layout)


def _is_plain_reshape(view: Buffer, owner: Buffer) -> bool:
    is_packed = not (view.ty.strides or owner.ty.strides) and has_plain_layout(view)
    return is_packed and dtype_of(view) == dtype_of(owner)


def _declares_a_view(statement: Stmt) -> bool:
    return isinstance(statement, tirx.DeclBuffer) and operation(statement.data) == "buffer_data"


def _in_expression(root: IrNode, scope: Scope) -> list[BufferAccess]:
    found: list[BufferAccess] = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        name = operation(node)
        load = node.args[0] if name == "address_of" else node
        if isinstance(load, ir.TensorLoad):
            found.extend(_in_expression(load.indices, scope))
            found.append(_by_lane("escape" if name else "read", load.source, load.indices, scope))
        elif name == "if_then_else":
            for part, inner in zip(node.args, (scope, *scope.sides(node.args[0])), strict=True):
                found.extend(_in_expression(part, inner))
        elif name == "tvm_access_ptr" and constant(node.args[4]) == _READ_ONLY_MASK:
            found.extend(BufferAccess("read", buffer, None, scope) for buffer in buffers_in(node))
        elif is_buffer(node):
            found.append(BufferAccess("escape", node, None, scope))
        else:
            if _is_atomic(node):  # it updates what its address points at
                found.extend(
                    BufferAccess("read", each, None, scope) for each in buffers_in(node.args)
                )
            return tvm_ffi.WalkResult.ADVANCE
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(root, ((ir.TensorLoad, ir.Call, ir.Var), visit), order="pre")
    return found


def _by_lane(action: Action, buffer: Buffer, indices: Sequence[Expr], scope: Scope) -> BufferAccess:
    *outer, last = indices or [None]  # only the last index may be a vector
    if last is None or lanes_of(dtype_of(last)) == 1:
        return BufferAccess(action, buffer, indices, scope)
    if not isinstance(last, tirx.Ramp):
        anywhere = tirx.Shuffle([last], [0]) + ir.Var("offset", element_of(dtype_of(last)))
        return BufferAccess(action, buffer, [*outer, anywhere], scope)
    lane = Loop(ir.Var("lane", dtype_of(last.base)), last.lanes)
    return BufferAccess(
        action, buffer, [*outer, last.base + last.stride * lane.var], scope.within(lane)
    )


def _is_atomic(node: IrNode) -> bool:
    if not isinstance(node, ir.Call):
        return False
    names = [operation(node), *(a.value for a in node.args[:1] if isinstance(a, ir.StringImm))]
    return any("atomic" in name.lower() for name in names)
