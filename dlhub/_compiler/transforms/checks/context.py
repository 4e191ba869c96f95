"""Where an expression is evaluated: inside which loops, under which conditions."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from tvm import ir

from dlhub._compiler.tir.aliases import Expr, IrNode, Stmt


@dataclass(frozen=True, eq=False)
class Loop:
    """`var` runs from `start`, and stays below `start + extent`."""

    var: ir.Var
    start: Expr
    extent: Expr
    step: Expr | None = None


@dataclass(frozen=True, eq=False)
class Guard:
    """A condition that holds. `eager` is its `Select`, `and` or `or`, which evaluates all parts."""

    condition: Expr
    eager: Expr | None = None


@dataclass(frozen=True, eq=False)
class Let:
    """A variable, or a buffer of one element, that never changes."""

    var: ir.Var
    value: Expr


Frame: TypeAlias = Loop | Guard | Let


@dataclass(frozen=True)
class Context:
    """The frames around a place, and the statements around it that a check may precede.

    Both are listed outermost first. Each statement has the number of frames that lie outside it.
    """

    frames: tuple[Frame, ...] = ()
    anchors: tuple[tuple[Stmt, int], ...] = ()

    def within(self, *frames: Frame) -> "Context":
        return replace(self, frames=self.frames + frames)

    def at(self, statement: Stmt) -> "Context":
        return replace(self, anchors=(*self.anchors, (statement, len(self.frames))))

    def unanchored(self) -> "Context":
        """For a place that a jump may skip, so that no check can be made ahead of it."""
        return replace(self, anchors=())

    def definition(self, node: IrNode) -> Loop | Let | None:
        """What gives a variable its value."""
        var = node.source if isinstance(node, ir.TensorLoad) else node
        named = (frame for frame in reversed(self.frames) if not isinstance(frame, Guard))
        return next((frame for frame in named if frame.var.same_as(var)), None)
