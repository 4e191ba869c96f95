"""Buffers that lie inside others: a block's matched regions, and views of another shape or type."""

from collections.abc import Sequence

from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import index, offset_of, wide
from dlhub._compiler.tir.nodes import buffers_in, find, is_buffer, operation


class Views:
    """Which buffer each of those under `body` lies in."""

    def __init__(self, body: Stmt) -> None:
        self.regions = {m.buffer: m.source for m in find(body, s_tir.MatchBufferRegion)}
        self.reshapes: dict[Buffer, Buffer] = {
            node.buffer: node.data.args[0]
            for node in find(body, tirx.DeclBuffer)
            if operation(node.data) == "buffer_data"
        }

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.regions, *self.reshapes]

    def owner(self, buffer: Buffer) -> Buffer:
        """The buffer whose memory it is: itself, unless it is a view."""
        if buffer in self.regions:
            return self.owner(self.regions[buffer].source)
        return self.owner(self.reshapes[buffer]) if buffer in self.reshapes else buffer

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, Sequence[Expr]]:
        """The same element in an owner or a reshaped view. No index may be a vector."""
        if buffer not in self.regions:
            return buffer, indices
        whole = self.regions[buffer]
        padded = [index(0)] * (len(whole.region) - len(indices)) + list(indices)
        pairs = zip(whole.region, padded, strict=True)
        return self.element(whole.source, [wide(span.min) + wide(i) for span, i in pairs])

    def offset(self, view: Buffer, indices: Sequence[Expr]) -> Expr:
        """How many of its own elements into its owner an element of a reshaped view lies."""
        return wide(view.ty.elem_offset) + offset_of(view, map(wide, indices))

    def changed_by(self, statement: Stmt) -> set[Buffer]:
        """The buffers that it may write or that it declares, and all that share their memory."""
        declarations = find(statement, tirx.AllocBuffer, tirx.DeclBuffer, s_tir.MatchBufferRegion)
        calls = find(statement, ir.Call)
        for node in declarations:  # to be viewed is not to be written
            if node.buffer in self.reshapes:
                del calls[next(i for i, call in enumerate(calls) if call.same_as(node.data))]
        addresses = [call for call in calls if operation(call) == "address_of"]
        changed = [store.buffer for store in find(statement, tirx.BufferStore)]
        changed += [each for call in calls for each in call.args if is_buffer(each)]
        changed += buffers_in([addresses, find(statement, tirx.TilePrimitiveCall)])
        owners = set(map(self.owner, changed))
        shared = {view for view in self.buffers if self.owner(view) in owners}
        allocated = {b for block in find(statement, s_tir.SBlock) for b in block.alloc_buffers}
        return owners | shared | allocated | {node.buffer for node in declarations}
