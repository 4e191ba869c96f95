"""Which buffers are `out`. Each claim is checked by running the function on poisoned outputs."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import s_tir, te, topi
from tvm.runtime import tensor
from tvm.script import tirx as T

import dlhub
from dlhub._base.devices import CPU
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.read import read
from dlhub._signatures.signature import Access, Kind
from dlhub._signatures.sizes import evaluate

POISON = 1e30
PROLOGUE = """
@T.prim_func(s_tir=True)
def f(a: T.handle, b: T.handle):
    n, m = T.int32(), T.int32()
    A = T.match_buffer(a, (n, m), "float32")
    B = T.match_buffer(b, {shape}, "float32")
"""


def script(shape, body):
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return tvm.script.from_source(PROLOGUE.format(shape=shape) + lines, {"T": T})


def reading(function, outputs=None):
    return read(function, CompileOptions(), outputs=outputs)


def survives_poison(function, **sizes):
    """Whether the last buffer comes out the same whatever it held, on every given size."""
    program, signature, _ = reading(function)
    run = program.build(CPU).function
    for values in zip(*sizes.values(), strict=True):
        bound = dict(zip(sizes, values, strict=True))
        shapes = [[evaluate(size, bound) for size in p.shape] for p in signature]
        inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes[:-1]]
        results = [tensor(np.full(shapes[-1], poison, np.float32)) for poison in (POISON, -7)]
        for result in results:
            run(*map(tensor, inputs), result)
        if not np.array_equal(*(result.numpy() for result in results)):
            return False
    return True


def access(function, outputs=None):
    return [p.access for p in reading(function, outputs)[1] if p.kind is Kind.ARRAY][-1]


# fmt: off
FILLED = {
    "plain": ("(n, m)", "for i, j in T.grid(n, m):\n  B[i, j] = A[i, j]"),
    "transposed": ("(m, n)", "for i, j in T.grid(n, m):\n  B[j, i] = A[i, j]"),
    "reversed": ("(n,)", "for i in range(n):\n  B[n - 1 - i] = 1.0"),
    "0-d": ("()", "B[()] = 0.0\nfor i, j in T.grid(n, m):\n  B[()] = B[()] + A[i, j]"),
    "both branches": ("(n, m)", """
for i, j in T.grid(n, m):
    if A[i, j] > 0.5:
        B[i, j] = 1.0
    else:
        B[i, j] = 0.0"""),
    "branches with loops": ("(n, m)", """
for i in range(n):
    if i % 2 == 0:
        for j in range(m):
            B[i, j] = 1.0
    else:
        for j in range(m):
            B[i, m - 1 - j] = A[i, j]"""),
    "zeroed then summed": ("(n,)", """
for i in range(n):
    B[i] = 0.0
    for j in range(m):
        B[i] = B[i] + A[i, j]"""),
    "zeroed then scattered": ("(4,)", """
for i in range(4):
    B[i] = 0.0
for i, j in T.grid(n, m):
    B[T.int32(A[i, j] * 4)] = B[T.int32(A[i, j] * 4)] + 1.0"""),
    "first iteration sets": ("(n,)", """
for i, k in T.grid(n, 3):
    if k == 0:
        B[i] = 0.0
    B[i] = B[i] + 1.0"""),
    "scan": ("(n, m)", """
for i, j in T.grid(n, m):
    B[i, j] = T.if_then_else(j == 0, A[i, j], B[i, j - 1] + A[i, j])"""),
    "peeled scan": ("(n + 1,)", "B[0] = 0.0\nfor i in range(1, n + 1):\n  B[i] = B[i - 1] + 1.0"),
    "concatenated": ("(n + m,)", """
for i in range(n):
    B[i] = 1.0
for i in range(m):
    B[n + i] = 2.0"""),
    "channels": ("(n, 3)", "for i in range(n):\n  B[i, 0] = 0.0\n  B[i, 2] = 2.0\n  B[i, 1] = 1.0"),
    "interleaved": ("(2 * n,)", "for i in range(n):\n  B[2 * i] = 0.0\n  B[2 * i + 1] = 1.0"),
    "flattened": ("(n * m,)", "for i, j in T.grid(n, m):\n  B[i * m + j] = A[i, j]"),
    "unflattened": ("(n, m)", "for f in range(n * m):\n  B[f // m, f % m] = 1.0"),
    "guarded tiles": ("(n,)", """
for i, j in T.grid(T.ceildiv(n, 4), 4):
    k = i * 4 + j
    if k < n:
        B[k] = 1.0"""),
    "short last tile": ("(n,)", """
for i in range(T.ceildiv(n, 4)):
    for j in range(T.min(4, n - i * 4)):
        B[i * 4 + j] = 1.0"""),
    "vectors and a tail": ("(n,)", """
for i in range(n // 4):
    B[T.ramp(i * 4, 1, 4)] = T.broadcast(T.float32(1), 4)
for i in range(n // 4 * 4, n):
    B[i] = 1.0"""),
    "matched rows": ("(n, 4)", """
for i in range(n):
    with T.sblock("row"):
        R = T.match_buffer(B[i, 0:4], (4,), "float32", offset_factor=1)
        for j in range(4):
            R[j] = 1.0"""),
    "flat view": ("(n, m)", """
F = T.decl_buffer((n * m,), "float32", data=B.data)
for i in range(n * m):
    F[i] = 1.0"""),
}
PARTIAL = {
    "one short": ("(n,)", "for i in range(n - 1):\n  B[i] = 1.0"),
    "late start": ("(n,)", "for i in range(1, n):\n  B[i] = 1.0"),
    "every other": ("(2 * n,)", "for i in range(n):\n  B[2 * i] = 1.0"),
    "stepped": ("(n,)", "for i in T.serial(0, n, step=2):\n  B[i] = 1.0"),
    "diagonal": ("(n, n)", "for i in range(n):\n  B[i, i] = 1.0"),
    "triangle": ("(n, n)", "for i in range(n):\n  for j in range(i + 1):\n    B[i, j] = 1.0"),
    "whole tiles only": ("(n,)", "for i, j in T.grid(n // 4, 4):\n  B[i * 4 + j] = 1.0"),
    "gaps in tiles": ("(4 * n,)", "for i, j in T.grid(n, 3):\n  B[i * 4 + j] = 1.0"),
    "masked": ("(n, m)", "for i, j in T.grid(n, m):\n  if A[i, j] > 0.5:\n    B[i, j] = 1.0"),
    "only when large": ("(n,)", "if n > 5:\n  for i in range(n):\n    B[i] = 1.0"),
    "inner loop may be empty": ("(n,)", "for i, j in T.grid(n, m):\n  B[i] = A[i, j]"),
    "a block that overstates": ("(n,)", """
for i in range(n // 2):
    with T.sblock("b"):
        v = T.axis.spatial(n, i)
        B[v] = 1.0"""),
    "a predicate that cuts": ("(n,)", """
for i in range(n):
    with T.sblock("b"):
        v = T.axis.spatial(n, i)
        T.where(i < n - 1)
        B[v] = 1.0"""),
    "part of a matched row": ("(n, 4)", """
for i in range(n):
    with T.sblock("row"):
        R = T.match_buffer(B[i, 1:4], (3,), "float32", offset_factor=1)
        for j in range(3):
            R[j] = 1.0"""),
    "a changing local": ("(n,)", "for i in range(n):\n  k = i\n  k = k // 2\n  B[k] = 1.0"),
    "a narrow index": ("(n,)", "for i in range(n):\n  B[T.int32(T.uint8(i))] = 1.0"),
    "break": ("(n,)", "for i in range(n):\n  if i == 2:\n    break\n  B[i] = 1.0"),
    "while": ("(n,)", "k = 1\nwhile k < n:\n  B[k] = 1.0\n  k = k + 1"),
}
UPDATED = {
    "accumulated": ("(n, m)", "for i, j in T.grid(n, m):\n  B[i, j] = B[i, j] + A[i, j]"),
    "reads ahead": ("(n,)", "for i in range(n):\n  B[i] = 1.0\n  B[i] = B[n - 1]\n  B[0] = B[i]"),
    "scan with no start": ("(n,)", "for i in range(1, n):\n  B[i] = B[i - 1]"),
    "one element cleared": ("(n,)", "B[0] = 0.0\nfor i in range(n):\n  B[i] = B[i] + 1.0"),
    "second iteration sets": ("(2,)", """
for k in range(3):
    if k == 1:
        B[0] = 0.0
    B[0] = B[0] + 1.0
    if k == 0:
        B[1] = B[0]"""),
    "cleared in one branch": ("(n, m)", """
for i, j in T.grid(n, m):
    if A[i, j] > 0.5:
        B[i, j] = 0.0
    B[i, j] = B[i, j] + 1.0"""),
    "scattered": ("(9,)", "for i, j in T.grid(n, m):\n  B[T.int32(A[i, j] * 4)] = 1.0"),
}
# fmt: on
SIZES = {"n": (1, 3, 8, 301, 5, 0), "m": (1, 7, 4, 2, 0, 3)}


@pytest.mark.parametrize("case", FILLED)
def test_a_buffer_written_in_full_is_out(case):
    function = script(*FILLED[case])
    assert access(function) is Access.OUT
    assert reading(function)[0].build(CPU).filled == {1}
    assert survives_poison(function, **SIZES)


@pytest.mark.parametrize("case", PARTIAL)
def test_a_buffer_written_in_part_is_inout_unless_named(case):
    function = script(*PARTIAL[case])
    assert access(function) is Access.INOUT
    assert not survives_poison(function, **SIZES)
    if case not in ("a changing local", "while"):  # their indices are loaded, as a scatter's are
        program, signature, returned = reading(function, ("B",))
        assert ([p.name for p in signature._outputs], returned) == (["B"], ())
        assert not program.filled


@pytest.mark.parametrize("case", UPDATED)
def test_an_update_stays_inout_and_is_returned_if_named(case):
    function = script(*UPDATED[case])
    assert access(function) is access(function, ("B",)) is Access.INOUT
    assert reading(function, (-1,))[2] == (1,)
    assert reading(function)[2] == ()


def operators(n, m):
    a, b = te.placeholder((n, m), name="A"), te.placeholder((m, 6), name="W")
    image, weights = te.placeholder((n, 2, 9, 9), name="X"), te.placeholder((3, 2, 3, 3), name="K")
    return {
        "add": [a, topi.add(a, 1.0)],
        "transpose": [a, topi.transpose(a)],
        "sum": [a, topi.sum(a, 1)],
        "total": [a, topi.sum(a)],
        "matmul": [a, b, topi.nn.matmul(a, b)],
        "softmax": [a, topi.nn.softmax(a)],
        "conv2d": [image, weights, topi.nn.conv2d(image, weights, 1, 1, 1)],
    }


@pytest.mark.parametrize("name", operators(1, 1))
def test_te_operators_are_out(name):
    function = te.create_prim_func(operators(te.var("n"), te.var("m"))[name])
    assert access(function) is Access.OUT
    assert survives_poison(function, n=(1, 5, 2), m=(3, 8, 0 if name != "softmax" else 1))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_a_running_sum_is_allocated(axis, exclusive):
    x = te.placeholder([te.var(name) for name in "nmk"])
    kernel = dlhub.kernel(te.create_prim_func([x, topi.cumsum(x, axis, exclusive=exclusive)]))
    for shape in ((2, 3, 4), (2, 0, 4)):
        ones = np.ones(shape, np.float32)
        np.testing.assert_array_equal(kernel(ones), ones.cumsum(axis) - exclusive)


@pytest.mark.parametrize(
    ("size", "lengths"),
    [
        (lambda n: n % 4, [3, 2]),
        (lambda n: T.min(n, 4), [3, 4]),
        (lambda n: T.min(n, 4) // 2 + T.max(n - 5, 0), [1, 3]),
        (lambda n: T.truncmod(n, 4), [3, 2]),
        (lambda n: T.truncdiv(n - 4, 2) + 1, [1, 2]),
    ],
)
def test_an_output_of_any_arithmetic_size_is_allocated(size, lengths):
    x = te.placeholder((te.var("n"),), name="x")
    function = te.create_prim_func([x, te.compute((size(x.shape[0]),), lambda i: x[i])])
    kernel = dlhub.kernel(function)
    for each in (kernel, dlhub.kernel(function, str(kernel.signature))):
        for n, length in 2 * [*zip((3, 6), lengths, strict=True)]:
            assert each(np.arange(n, dtype="f")).tolist() == list(range(length))


def matmul(n, m):
    schedule = s_tir.Schedule(te.create_prim_func(operators(n, m)["matmul"]))
    return schedule, schedule.get_child_blocks(schedule.get_sblock("root"))[-1]


@pytest.mark.parametrize("sizes", [(te.var("n"), te.var("m")), (13, 10), (16, 8)], ids=str)
@pytest.mark.parametrize("finish", ["nothing", "decompose", "cache"])
def test_a_tiled_parallel_matmul_is_out(sizes, finish):
    schedule, block = matmul(*sizes)
    i, j, k = schedule.get_loops(block)
    (i0, i1), (j0, j1), (k0, k1) = (schedule.split(loop, [None, 4]) for loop in (i, j, k))
    schedule.reorder(i0, j0, k0, i1, k1, j1)
    if finish == "cache":
        schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), j0)
    schedule.parallel(schedule.fuse(i0, j0))
    schedule.vectorize(j1)
    if finish == "decompose":
        schedule.decompose_reduction(block, k0)
    assert access(schedule.mod) is Access.OUT
    if finish != "cache" or isinstance(sizes[0], int):  # TVM can't size that cache for any n
        assert survives_poison(schedule.mod, n=(1, 9, 16), m=(5, 8, 0))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_splits_and_fusions_keep_a_buffer_out(data):
    shape = data.draw(
        st.sampled_from([(6, 10, 4), (te.var("n"), te.var("m"), 3), (te.var("n"), 8)])
    )
    source = te.placeholder(shape, name="A")
    schedule = s_tir.Schedule(te.create_prim_func([source, topi.exp(source)]))
    block = schedule.get_sblock("compute")
    loops = schedule.get_loops(block)
    first = data.draw(st.integers(0, len(loops) - 1))
    schedule.fuse(*loops[first:])
    for _ in range(data.draw(st.integers(1, 2))):
        loop = data.draw(st.sampled_from(list(schedule.get_loops(block))))
        schedule.split(loop, [None, data.draw(st.sampled_from([2, 3, 8, 64]))])
    schedule.reorder(*data.draw(st.permutations(list(schedule.get_loops(block)))))
    assert access(schedule.mod) is Access.OUT


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_out_is_never_claimed_falsely(data):
    """Random nests, mostly wrong by a little, against the same source run as Python."""

    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    body = ""
    for _ in range(pick(1, 1, 2)):
        outer = pick("n", "n", "n - 1", "(n + 1) // 2", "n // 2", "1, n", "2 * n")
        index = pick("i", "i", "2 * i + j", "n - 1 - i", "i // 2", "i + j", "i + 1", "i % 2")
        source = pick("1.0", "1.0", f"B[{index}]", f"B[{index} - 1]", "B[0]")
        body += (
            f"for i in range({outer}):\n"
            f"  for j in range({pick('1', '2', '2', 'm', 'i', 'i + 1')}):\n"
            f"    if {pick('j == 0', 'j == 1', 'i < 1', 'n < 0', 'i != j')}:\n"
            f"      B[{index}] = 0.0\n"
            f"    if {pick('0 <= j', f'{index} < n', f'{index} < n - 1', 'j < 1', 'i > 0')}:\n"
            f"      B[{index}] = {source}\n"
        )
    if access(script("(n,)", body)) is Access.OUT:
        for n, m in np.ndindex(6, 3):
            written = Written(n)
            exec(body, {"B": written, "n": n, "m": m})
            assert written.keys() >= set(range(n)), body


class Written(dict):
    def __init__(self, size):
        self.size = size

    def __missing__(self, index):
        assert not 0 <= index < self.size, "read before it was written"


def test_an_escaped_buffer_needs_outputs():
    function = script("(n,)", 'T.call_packed("fill", A, B)')
    with pytest.raises(dlhub.ArgumentError, match=r"A is passed to another function.*outputs="):
        reading(function)
    program, signature, _ = reading(function, ("B",))
    assert str(signature) == "A: float32[n, m], out B: float32[n]"
    assert not program.filled


def test_an_atomic_update_is_inout():
    call = 'T.call_extern("float32", "atomicAdd", T.address_of(B[0]), A[i, 0])'
    assert access(script("(n,)", f"for i in range(n):\n  {call}"), ("B",)) is Access.INOUT


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(("A",), "never writes"), (("BB",), "Did you mean 'B'"), ((2,), "got 2")],
)
def test_outputs_must_name_written_buffers(outputs, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        reading(script(*FILLED["plain"]), outputs)
