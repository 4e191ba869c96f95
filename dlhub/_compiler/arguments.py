"""What a kernel's code needs of its arguments: their alignment, strides and sizes."""

import math

from tvm import tirx

from dlhub._compiler.analysis.effects import Effects
from dlhub._compiler.arithmetic.narrow_floats import with_wide_scalars
from dlhub._compiler.cuda import schedule as gpu
from dlhub._compiler.jobs import Job, JobKind
from dlhub._compiler.tir import rewrites
from dlhub._compiler.tir.aliases import Buffer, IrNode
from dlhub._compiler.tir.nodes import dtype_of, is_buffer
from dlhub._compiler.transforms import reductions
from dlhub._kernels.program import ELEMENT_ALIGNMENT, TVM_ALIGNMENT, Build


def refusing_empty(
    job: Job, function: tirx.PrimFunc, effects: Effects
) -> tuple[tirx.PrimFunc, tuple[tuple[int, int], ...]]:
    """Refuse the empty reductions that have no answer, such as an argmax.

    Where such a length is an axis of the user's array, the call checks it, and can name the
    argument: those are returned, as (position, axis). The function itself checks any other.
    """
    axes: dict[IrNode, tuple[int, int]] = {}
    if job.kind is JobKind.KERNEL:
        for position, shape in effects.shapes.items():
            for axis, size in enumerate(shape):
                axes.setdefault(size, (position, axis))
    nonempty = []
    for size, length in reductions.required_lengths(effects).items():
        if size in axes:
            nonempty.append(axes[size])
        else:
            function = reductions.refusing_empty(job.name, function, length)
    return function, tuple(nonempty)


def declared(
    job: Job, function: tirx.PrimFunc, scheduled: tirx.PrimFunc, effects: Effects
) -> tuple[tirx.PrimFunc, Build]:
    """`function` with the alignment and the strides that its loops allow, and what it then needs.

    `scheduled` is the function without its checks. On the CPU, `effects` are that one's.
    """
    align = job.options.align or ELEMENT_ALIGNMENT
    if job.on_gpu:
        effects = Effects(scheduled)
        if gpu.has_vectors(scheduled):
            align = max(align, gpu.VECTOR_ALIGNMENT)
    # Code that can't be seen may rely on the alignment that the buffers declare.
    if effects.exposed and not job.options.align:
        buffers = filter(is_buffer, function.params)
        align = max(align, TVM_ALIGNMENT, *(buffer.ty.data_alignment for buffer in buffers))
    if align or effects.retyped:
        align = max(align, *map(rewrites.element_size, effects.buffers))
    function = rewrites.redeclared(function, effects.buffers, align, job.strides)
    index_bits = 32 if any(map(_may_overflow, filter(is_buffer, function.params))) else 64
    return with_wide_scalars(function), Build(None, align, generated=True, index_bits=index_bits)


def _may_overflow(buffer: Buffer) -> bool:
    """Whether 32-bit arithmetic can meet an index that is too large for it."""
    narrow = [s for s in (*buffer.ty.shape, *buffer.ty.strides) if dtype_of(s).endswith("32")]
    constants = [size.value for size in narrow if isinstance(size, tirx.IntImm)]
    return len(constants) < len(narrow) or math.prod(constants) >= 2**31
