"""Brings a slice of an operand to shared memory: first to registers, and then to its place.

Between the two steps the block multiplies the slice before, which hides the wait for this one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from dlhub._compiler.analysis.linear import slope, step_of
from dlhub._compiler.analysis.polynomials import poly
from dlhub._compiler.cuda.rules.launching import THREADS
from dlhub._compiler.cuda.rules.products.spans import Span, unrolled
from dlhub._compiler.ir.stages import Axis
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.dtypes import bits_of
from dlhub._compiler.tir.expressions import constant, loads_in, offset_of, substituted
from dlhub._compiler.tir.nodes import dtype_of

WARP = 32
_RUN_BITS, _RUN_WORDS = 128, 4  # the widest load

# The address is tested as the kernel runs, so the arguments need no alignment.
_FETCH_RUN = """
template <class Element>
__forceinline__ __device__ void dlhub_fetch_run(void* words, int at, const Element& first,
                                                long long count) {
  constexpr int length = 16 / sizeof(Element), per_word = length / 4;
  using Bits = typename std::conditional<length == 8, unsigned short, unsigned char>::type;
  unsigned* to = (unsigned*)words + at;
  if (count >= length && (unsigned long long)&first % 16 == 0) {
    const uint4 run = *(const uint4*)&first;
    to[0] = run.x, to[1] = run.y, to[2] = run.z, to[3] = run.w;
    return;
  }
  to[0] = to[1] = to[2] = to[3] = 0;
  const int known = count < 0 ? 0 : count < length ? count : length;
#pragma unroll
  for (int i = 0; i < length; ++i) {
    const unsigned bits = i < known ? ((const Bits*)&first)[i] : 0;
    to[i / per_word] |= bits << i % per_word * (32 / per_word);
  }
}
"""
_PLACE_RUN = """
__forceinline__ __device__ void dlhub_place_run(void* slice, int byte, const void* words, int at) {
  const unsigned* from = (const unsigned*)words + at;
  *(uint4*)((char*)slice + byte) = make_uint4(from[0], from[1], from[2], from[3]);
}
"""


@dataclass(frozen=True)
class Operand:
    """What a block needs of one operand: its `value` at each of some rows or columns, and terms."""

    value: Expr
    side: Span
    terms: Span

    @functools.cached_property
    def lies_along_terms(self) -> bool:
        """Whether it is neighbouring terms that are neighbours in memory, and not rows."""

        def gaps(span: Span) -> int:
            steps = [step_of(load, span.axes[-1].var) for load in loads_in(self.value)]
            return sum(WARP if step is None else min(abs(step), WARP) for step in steps)

        # A window lies along both, and has few terms in a row.
        is_short = self.terms.axes[-1].is_under(8) and not self.side.axes[-1].is_under(8)
        return gaps(self.terms) < gaps(self.side) or (
            gaps(self.terms) == gaps(self.side) and not is_short
        )

    @property
    def run(self) -> int:
        """How many of its elements one wide load takes, or 1 if they don't lie side by side."""
        *outer, last = (self.terms if self.lies_along_terms else self.side).axes
        load, length = self.value, _RUN_BITS // bits_of(dtype_of(self.value))
        if not isinstance(load, ir.TensorLoad) or (outer and (constant(last.extent) or 1) % length):
            return 1
        return length if slope(offset_of(load.source, load.indices), last.var) == poly(1) else 1


class Copy(NamedTuple):
    """A thread's statements for one operand."""

    setup: list[Stmt]  # before the first slice
    fetch: Stmt  # from global memory to registers
    place: Stmt  # from there to shared memory


def copy(
    operand: Operand,
    buffer: Buffer,
    position: Callable[[Expr, Expr], Expr],
    thread: Expr,
    run: int = 1,
) -> Copy:
    """Each element goes to `buffer[position(row, term)]`, and terms past the last are zeros.

    Neighbouring threads take neighbouring runs of `run` elements, which is 1 or the operand's own.
    """
    side, terms, dtype = operand.side, operand.terms, dtype_of(operand.value)
    along, across = (terms, side) if operand.lies_along_terms else (side, terms)
    lanes = min(along.width // run, WARP)
    first = Axis.new("along", along.width // (lanes * run))
    second = Axis.new("across", across.width // (THREADS // lanes))
    sweeps = [
        (first, (first.var * lanes + thread % lanes) * run),
        (second, second.var * (THREADS // lanes) + thread // lanes),
    ]
    (by_term, term), (by_row, row) = sweeps if operand.lies_along_terms else reversed(sweeps)
    holding_rows, rows = side.held(by_row, row)
    holding_terms, own_terms = terms.held(by_term, term)
    value, slot = (
        substituted(operand.value, rows | own_terms),
        first.var * second.extent + second.var,
    )
    count = int(first.extent * second.extent)
    if run == 1:
        fetched = local_buffer("fetched", dtype, count)
        fetch = tirx.BufferStore(fetched, value, [slot])
        padded = tirx.Select(terms.has(term), fetched[slot], tirx.const(0, dtype))
        place = tirx.BufferStore(buffer, padded, [position(row, term)])
    else:
        fetched, at = local_buffer("fetched", "uint32", count * _RUN_WORDS), slot * _RUN_WORDS
        left = terms.left(term) if operand.lies_along_terms else side.left(row)
        left = tirx.Select(terms.has(term), left, tirx.const(0, dtype_of(left)))
        byte = position(row, term) * (bits_of(dtype) // 8)
        fetch = call("dlhub_fetch_run", _FETCH_RUN, fetched.data, at, value, left)
        place = call("dlhub_place_run", _PLACE_RUN, buffer.data, byte, fetched.data, at)
    return Copy(
        [tirx.AllocBuffer(fetched), *holding_rows],
        tirx.stmt_seq(*holding_terms, unrolled([by_term, by_row], fetch)),
        unrolled([by_term, by_row], place),
    )


def call(name: str, source: str, *arguments: Expr | int) -> Stmt:
    """A call of a function in CUDA C++, which `source` defines."""
    return tirx.Evaluate(cuda_func_call(name, *arguments, source_code=source))
