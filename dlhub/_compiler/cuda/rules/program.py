"""The default schedule for a GPU: read the loops as stages, fuse them, and give each its rule."""

import tvm_ffi
from tvm import tirx

from dlhub._compiler.analysis.dependences import is_transparent
from dlhub._compiler.cuda.counts import with_named_counts
from dlhub._compiler.cuda.rules import contraction, fallback, points, reduction
from dlhub._compiler.cuda.rules.launching import either
from dlhub._compiler.ir.coalescing import coalesced, in_groups
from dlhub._compiler.ir.nests import Opaque, Step
from dlhub._compiler.ir.stages import joint_extent
from dlhub._compiler.ir.writing import with_temporaries
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.blocks import as_plain_loops
from dlhub._compiler.tir.expressions import (
    offset_of,
    product,
    wide,
    with_accesses,
)
from dlhub._compiler.tir.nodes import (
    buffers_in,
    dtype_of,
    find,
    thread_of,
    variables_in,
)
from dlhub._compiler.tir.rewrites import through
from dlhub._compiler.transforms.fusion import steps_of
from dlhub._compiler.transforms.narrowing import with_narrow_temporaries
from dlhub._compiler.transforms.rows import RowGroup, grouped


def scheduled(function: tirx.PrimFunc, capability: int, *, is_packed: bool) -> tirx.PrimFunc | None:
    """None if it has views or a schedule, or its statements share more than arrays.

    `capability` is the GPU's, such as 90. `is_packed` is whether its parameters will keep the
    strides that they have now.
    """
    if (plain := as_plain_loops(function)) is None:
        return None
    steps, temporaries = with_narrow_temporaries(*steps_of(plain.body, is_math_cheap=True))
    if not all(_stands_alone(step) for step in steps if isinstance(step, Opaque)):
        return None
    launches = [_step(step, capability, is_packed) for step in grouped(steps, set())]
    body = _with_flat_arrays(with_temporaries(launches, temporaries))
    body = with_named_counts(body, variables_in(plain.params) - set(buffers_in(plain.params)))
    return through(plain.with_body(body).with_attr("s_tir", True), [tirx.transform.ConvertSSA()])


def _stands_alone(step: Opaque) -> bool:
    is_name = isinstance(step.statement, tirx.Bind)
    return not is_name and (is_transparent(step.statement) or not step.reads)


def _step(step: Step | RowGroup, capability: int, is_packed: bool) -> Stmt:
    if isinstance(step, Opaque):
        return fallback.launches_of(step.statement)
    if isinstance(step, RowGroup):
        seed = step.seed
        return either(
            reduction.has_few_long_rows(seed),
            lambda: tirx.stmt_seq(*(_step(each, capability, is_packed) for each in step.whole)),
            lambda: reduction.by_rows(step.axes, step.stages, joint_extent(seed.reduced)),
        )
    stage = coalesced(step) if is_packed else in_groups(step)
    if not stage.reduction:
        return points.schedule(stage)
    return contraction.schedule(stage, capability, is_packed=is_packed) or reduction.schedule(stage)


def _with_flat_arrays(body: Stmt) -> Stmt:
    """The arrays between launches, in global memory and with one axis each.

    A merged index runs on into the next row, and TVM would shrink an array to the rows it sees.
    """
    launches = [loop for loop in find(body, tirx.For) if thread_of(loop)]
    own = {node.buffer for node in find(launches, tirx.AllocBuffer)}
    arrays = [node.buffer for node in find(body, tirx.AllocBuffer) if node.buffer not in own]
    counts = [product(tirx.max(wide(size), 0) for size in old.ty.shape) for old in arrays]
    flat = {
        old: tirx.decl_buffer([count], dtype_of(old), old.name)
        for old, count in zip(arrays, counts, strict=True)
    }

    def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        if buffer not in flat:
            return buffer, indices
        return flat[buffer], [offset_of(buffer, map(wide, indices))]

    def allocation(node: Stmt) -> Stmt:
        return tirx.AllocBuffer(flat[node.buffer]) if node.buffer in flat else node

    return tvm_ffi.structural_map(with_accesses(body, place), (tirx.AllocBuffer, allocation))
