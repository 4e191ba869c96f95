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
from dlhub._compiler.analysis.polynomials import Poly, polynomial
from dlhub._compiler.cuda.rules.launching import THREADS
from dlhub._compiler.cuda.rules.products.spans import Span, held, unrolled
from dlhub._compiler.ir.stages import Axis
from dlhub._compiler.ir.writing import local_buffer
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.dtypes import bits_of
from dlhub._compiler.tir.expressions import (
    INDEX,
    constant,
    index,
    loads_in,
    may_trap,
    offset_of,
    substituted,
    uses,
    wide,
    with_accesses,
)
from dlhub._compiler.tir.nodes import dtype_of

WARP = 32
_RUN_BYTES = 16  # the widest load
_RUN_WORDS = 9  # two such loads, and how many bytes into them the run starts

# The address is tested as the kernel runs, so the arguments need no alignment. `before` counts the
# elements of the line that come before `first`, and `after` the others.
_FETCH_RUN = """
template <class Element>
__forceinline__ __device__ void dlhub_fetch_run(void* words, int at, const Element& first,
                                                long long before, long long after) {
  constexpr int length = 16 / sizeof(Element), per_word = length / 4;
  using Bits = typename std::conditional<length == 8, unsigned short, unsigned char>::type;
  unsigned* to = (unsigned*)words + at;
  const int skew = (unsigned long long)&first % 16;
  const uint4* aligned = (const uint4*)((const char*)&first - skew);
  if (skew ? before >= length && after >= 2 * length : after >= length) {
    const uint4 low = aligned[0];
    to[0] = low.x, to[1] = low.y, to[2] = low.z, to[3] = low.w, to[8] = skew;
    if (!skew) return;
    const uint4 high = aligned[1];
    to[4] = high.x, to[5] = high.y, to[6] = high.z, to[7] = high.w;
    return;
  }
  const int count = after < length ? after : length;
  to[0] = to[1] = to[2] = to[3] = to[8] = 0;
  if (!count) return;
#pragma unroll
  for (int i = 0; i < length; ++i) {
    const unsigned bits = ((const Bits*)&first)[i < count ? i : 0];
    to[i / per_word] |= (i < count ? bits : 0) << i % per_word * (32 / per_word);
  }
}
"""
_PLACE_RUN = """
__forceinline__ __device__ void dlhub_place_run(void* slice, int byte, void* words, int at) {
  unsigned* run = (unsigned*)words + at;
  if (const unsigned skew = run[8]) {
#pragma unroll
    for (int i = 0; i < 6; ++i) run[i] = skew & 8 ? run[i + 2] : run[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) run[i] = skew & 4 ? run[i + 1] : run[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) run[i] = __funnelshift_r(run[i], run[i + 1], 8 * skew);
  }
  *(uint4*)((char*)slice + byte) = make_uint4(run[0], run[1], run[2], run[3]);
}
"""


@dataclass(frozen=True)
class Operand:
    """What a block needs of one operand: its `value` at each of some rows or columns, and terms."""

    value: Expr
    side: Span
    terms: Span
    is_packed: bool  # whether its arrays have the strides that they declare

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
        load, length = self.value, 8 * _RUN_BYTES // bits_of(dtype_of(self.value))
        if not isinstance(load, ir.TensorLoad) or (outer and (constant(last.extent) or 1) % length):
            return 1
        is_dense = self.is_packed and slope(offset_of(load.source, load.indices), last.var) == 1
        return length if is_dense else 1

    def separated(self) -> tuple[Expr, dict[Expr, Expr], dict[Expr, Expr]]:
        """Its value, with names for the parts of each offset that the row or the term decides.

        The two dictionaries say what those stand for. A thread then only adds them for each load.
        """
        rows, terms = ([axis.var for axis in span.axes] for span in (self.side, self.terms))
        by_row, by_term = {each: each for each in rows}, {each: each for each in terms}

        def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
            if not indices or buffer.ty.strides or loads_in(indices) or may_trap(indices):
                return buffer, indices
            offset = polynomial(offset_of(buffer, map(wide, indices)))
            parts = [Poly([monomial]).expression for monomial in offset.terms.items()]
            if any(uses(part, *rows) and uses(part, *terms) for part in parts):
                return buffer, indices
            row, term = ir.Var("row", INDEX), ir.Var("term", INDEX)
            by_row[row] = sum((part for part in parts if not uses(part, *terms)), index(0))
            by_term[term] = sum((part for part in parts if uses(part, *terms)), index(0))
            return buffer, [*[index(0)] * (len(indices) - 1), row + term]

        value = with_accesses(self.value, place) if self.is_packed else self.value
        return value, by_row, by_term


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
    value, of_row, of_term = operand.separated()
    holding_rows, rows = held(side.values(of_row, row), by_row)
    holding_terms, own_terms = held(terms.values(of_term, term), by_term)
    value, slot = substituted(value, rows | own_terms), first.var * second.extent + second.var
    count = int(first.extent * second.extent)
    if run == 1:
        fetched = local_buffer("fetched", dtype, count)
        fetch = tirx.BufferStore(fetched, value, [slot])
        padded = tirx.Select(terms.has(term), fetched[slot], tirx.const(0, dtype))
        place = tirx.BufferStore(buffer, padded, [position(row, term)])
    else:
        fetched, at = local_buffer("fetched", "uint32", count * _RUN_WORDS), slot * _RUN_WORDS
        before = (rows | own_terms)[along.axes[-1].var]
        is_inside = tirx.all(terms.has(term), side.has(row))
        after = tirx.Select(is_inside, along.axes[-1].extent - before, index(0))
        fetch = call("dlhub_fetch_run", _FETCH_RUN, fetched.data, at, value, before, after)
        byte = position(row, term) * (_RUN_BYTES // run)
        place = call("dlhub_place_run", _PLACE_RUN, buffer.data, byte, fetched.data, at)
    return Copy(
        [tirx.AllocBuffer(fetched), *holding_rows],
        tirx.stmt_seq(*holding_terms, unrolled([by_term, by_row], fetch)),
        unrolled([by_term, by_row], place),
    )


def call(name: str, source: str, *arguments: Expr | int) -> Stmt:
    """A call of a function in CUDA C++, which `source` defines."""
    return tirx.Evaluate(cuda_func_call(name, *arguments, source_code=source))
