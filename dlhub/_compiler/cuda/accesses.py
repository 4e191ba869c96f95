"""A thread's wide and atomic accesses to memory.

A rule writes each as a store of a call, whose operands are the elements concerned. TVM's passes
then flatten them as they do any others, and no address escapes before the code is generated.

Before:  held[0] = dlhub.load_run(x[i], x[i + 1], count, 4)
After:   dlhub_load_run<4>(&held[0], &x[i], 1, count)

The thread looks at the address itself, and takes an element at a time where a wide access would be
misaligned. So no argument is ever copied for its alignment.
"""

from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.backend.cuda.op import cuda_func_call

from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import index
from dlhub._compiler.tir.nodes import dtype_of, find, is_float

# The attribute of a function whose buffers TVM mustn't shrink to the elements that it sees used.
IS_COMPACT = "dlhub.is_compact"

_RUNS = """
#ifndef DLHUB_RUNS
#define DLHUB_RUNS
template <int bytes> struct dlhub_word { using type = uint4; };
template <> struct dlhub_word<8> { using type = uint2; };
template <> struct dlhub_word<4> { using type = unsigned; };
template <> struct dlhub_word<2> { using type = unsigned short; };

template <int lanes, class Held, class Element>
__forceinline__ __device__ void dlhub_load_run(Held* held, const Element* first, long long step,
                                               int count) {
  using Word = typename dlhub_word<lanes * sizeof(Element)>::type;
  const Element* lowest = step < 0 ? first - (lanes - 1) : first;
  if ((step == 1 || step == -1) && count == lanes && (size_t)lowest % sizeof(Word) == 0) {
    Element elements[lanes];
    Word words[sizeof elements / sizeof(Word)];
#pragma unroll
    for (int i = 0; i < sizeof elements / sizeof(Word); ++i) words[i] = ((const Word*)lowest)[i];
    memcpy(elements, words, sizeof elements);
#pragma unroll
    for (int i = 0; i < lanes; ++i) held[i] = step < 0 ? elements[lanes - 1 - i] : elements[i];
  } else {
#pragma unroll
    for (int i = 0; i < lanes; ++i) held[i] = first[step * (i < count ? i : count - 1)];
  }
}

template <int lanes, class Held, class Element>
__forceinline__ __device__ void dlhub_store_run(const Held* held, Element* first, long long step,
                                                int count) {
  using Word = typename dlhub_word<lanes * sizeof(Element)>::type;
  Element* lowest = step < 0 ? first - (lanes - 1) : first;
  if ((step == 1 || step == -1) && count == lanes && (size_t)lowest % sizeof(Word) == 0) {
    Element elements[lanes];
    Word words[sizeof elements / sizeof(Word)];
#pragma unroll
    for (int i = 0; i < lanes; ++i) elements[i] = step < 0 ? held[lanes - 1 - i] : held[i];
    memcpy(words, elements, sizeof elements);
    Word* aligned = (Word*)__builtin_assume_aligned(lowest, sizeof(Word));
#pragma unroll
    for (int i = 0; i < sizeof elements / sizeof(Word); ++i) aligned[i] = words[i];
  } else {
#pragma unroll
    for (int i = 0; i < lanes; ++i) if (i < count) first[step * i] = held[i];
  }
}
#endif
"""
_ATOMIC = """
template <class T> __forceinline__ __device__ void {name}(T* element, decltype(T()) term) {{
  {body}
}}
"""
# A NaN wins, as it does in any other maximum.
_FLOAT_EXTREME = """{word} seen = 0, expected;
  do {{
    T best;
    memcpy(&best, &(expected = seen), sizeof best);
    if (!(best {beats} term || best != best)) best = term;
    memcpy(&seen, &best, sizeof best);
    seen = atomicCAS(({word}*)element, expected, seen);
  }} while (seen != expected);"""
_WORDS = {
    "int32": "int",
    "uint32": "unsigned",
    "float32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float64": "unsigned long long",
}
_ATOMICS = {
    Combiner.SUM: "atomicAdd",
    Combiner.MAX: "atomicMax",
    Combiner.MIN: "atomicMin",
    Combiner.AND: "atomicAnd",
    Combiner.OR: "atomicOr",
    Combiner.XOR: "atomicXor",
}


def _operator(name: str) -> Any:
    ir.register_op_attr(name, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
    ir.register_op_attr(name, "TScriptPrinterName", name)
    return ir.Op.get(name)


_LOAD, _STORE, _UPDATE = map(_operator, ("dlhub.load_run", "dlhub.store_run", "dlhub.atomic"))


def load_run(held: Buffer, first: Expr, second: Expr, count: Expr) -> Stmt:
    """Fills `held` with `count` evenly spaced elements, and then with copies of the last.

    `second` only gives the spacing, so it need not exist.
    """
    call = ir.Call(_LOAD, [first, second, count, held.ty.shape[0]], ret_ty=first.ty)
    return tirx.BufferStore(held, call, [index(0)])


def store_run(held: Buffer, first: Expr, second: Expr, count: Expr) -> Stmt:
    """The reverse of `load_run`, for the first `count` of `held`."""
    call = ir.Call(_STORE, [held[0], second, count, held.ty.shape[0]], ret_ty=first.ty)
    return tirx.BufferStore(first.source, call, first.indices)


def has_atomic(combiner: Combiner, dtype: str) -> bool:
    return combiner in _ATOMICS and dtype in _WORDS


def atomic_update(element: Expr, combiner: Combiner, term: Expr) -> Stmt:
    """Combines `term` into `element`, whatever other threads do so at the same time."""
    call = ir.Call(_UPDATE, [element, term, ir.StringImm(combiner.name)], ret_ty=element.ty)
    return tirx.BufferStore(element.source, call, element.indices)


def with_accesses_defined(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Device code that TVM has finished with, and that brings the source of these accesses."""
    return tvm_ffi.structural_map(kernel, (tirx.BufferStore, _defined))


def _defined(store: Stmt) -> Stmt:
    call = store.value
    while isinstance(call, tirx.Cast):  # a bool is stored as a byte
        call = call.value
    if not isinstance(call, ir.Call) or call.op not in (_LOAD, _STORE, _UPDATE):
        return store
    stored = tirx.BufferLoad(store.buffer, store.indices)
    if call.op == _UPDATE:
        return _atomic(stored, Combiner[call.args[2].value], call.args[1])
    read, second = (find(operand, ir.TensorLoad)[-1] for operand in call.args[:2])
    held, first, verb = (stored, read, "load") if call.op == _LOAD else (read, stored, "store")
    step = sym.Analyzer().simplify(index(second.indices[0]) - index(first.indices[0]))
    name, operands = f"dlhub_{verb}_run<{int(call.args[3])}>", map(tirx.address_of, (held, first))
    return tirx.Evaluate(cuda_func_call(name, *operands, step, call.args[2], source_code=_RUNS))


def _atomic(element: Expr, combiner: Combiner, term: Expr) -> Stmt:
    dtype, is_extreme = dtype_of(element), combiner in (Combiner.MAX, Combiner.MIN)
    if is_float(element) and is_extreme:
        beats = ">" if combiner is Combiner.MAX else "<"
        body = _FLOAT_EXTREME.format(word=_WORDS[dtype], beats=beats)
    else:
        # CUDA has nothing but extremes for signed integers of 64 bits.
        word = "T" if is_float(element) else _WORDS[dtype if is_extreme else f"uint{dtype[-2:]}"]
        body = f"{_ATOMICS[combiner]}(({word}*)element, ({word})term);"
    name = f"dlhub_atomic_{combiner.name.lower()}_{dtype}"
    source = _ATOMIC.format(name=name, body=body)
    return tirx.Evaluate(cuda_func_call(name, tirx.address_of(element), term, source_code=source))
