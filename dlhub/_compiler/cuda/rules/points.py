"""A thread for each point of a stage. Neighbouring threads write neighbouring elements."""

from tvm import tirx

from dlhub._compiler.cuda.rules.launching import THREADS, coordinates, launch, rounded_up
from dlhub._compiler.ir.stages import Stage, joint_extent
from dlhub._compiler.ir.writing import at_one_point
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import substituted


def schedule(stage: Stage) -> Stmt:
    """Any map or plain reduction. Its terms keep their order."""
    threads = THREADS if stage.axes else 1
    blocks = rounded_up(joint_extent(stage.axes), threads)
    return launch(blocks, lambda block, thread: at(stage, block * threads + thread), threads)


def at(stage: Stage, point: Expr) -> Stmt:
    """What `stage` does at one of its points, and nothing past the last."""
    body = substituted(at_one_point(stage), coordinates(stage.axes, point))
    return tirx.IfThenElse(point < joint_extent(stage.axes), body, None)
