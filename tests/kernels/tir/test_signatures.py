"""The signature read from TIR, and a given one checked against it."""

import pytest
import tvm
from tvm import te, topi
from tvm.script import ir as I
from tvm.script import tirx as T

import dlhub
from dlhub._compiler.jobs import CompileOptions
from dlhub._compiler.read import read
from dlhub._signatures.parser import parse_signature


def signature_of(function, signature=None, outputs=None, **options):
    given = signature and parse_signature(signature)
    return str(read(function, CompileOptions.parse(**options), signature=given, outputs=outputs)[1])


def declaring(*buffers):
    matches = "".join(
        f"    {name.upper()} = T.match_buffer({name}, {buffer})\n"
        for name, buffer in zip("ab", buffers, strict=False)
    )
    handles = ", ".join(f"{name}: T.handle" for name in "ab"[: len(buffers)])
    return tvm.script.from_source(
        f"@T.prim_func(s_tir=True)\ndef f({handles}):\n"
        f"    n, m, s, t = T.int64(), T.int64(), T.int64(), T.int64()\n{matches}    T.evaluate(0)",
        {"T": T},
    )


@T.prim_func(s_tir=True)
def scale(x: T.handle, y: T.handle, count: T.int32, alpha: T.float32, flip: T.bool):
    n = T.int32()
    X = T.match_buffer(x, (n, count), "float32")
    Y = T.match_buffer(y, (n * count,), "float32")
    for i, j in T.grid(n, count):
        Y[i * count + j] = T.if_then_else(flip, -alpha, alpha) * X[i, j]


def test_scalars_may_serve_as_sizes():
    assert signature_of(scale) == (
        "X: float32[n, count], out Y: float32[n*count], count: int32, alpha: float32, flip: bool"
    )


def test_names_are_made_distinct_identifiers():
    rows, columns = te.var("n"), te.var("n")
    first, second = (te.placeholder((rows, columns), name="layer.0/in") for _ in range(2))
    third = te.placeholder((rows, columns), name="lambda")
    result = te.compute((rows, columns), lambda *i: first[i] + second[i] + third[i], name="2")
    names = [
        p.name
        for p in parse_signature(signature_of(te.create_prim_func([first, second, third, result])))
    ]
    assert len(set(names)) == 4
    assert all(name.isidentifier() for name in names)
    assert "[n, n_1]" in signature_of(te.create_prim_func([first, topi.exp(first)]))


@pytest.mark.parametrize(
    ("buffers", "expected"),
    [
        (["(n, n % 4, n - 2), 'int8'"], "A: int8[n, n - n//4*4, n - 2]"),
        (["(n, T.max(n, 3)), 'bfloat16'"], "A: bfloat16[n, max(n, 3)]"),
        (["(n, T.Select(n > 3, n, 2 * n)), 'bool'"], "A: bool[n, _]"),
        (["(), 'float32x4'"], "A: float32x4[]"),
        (["(n, m), strides=(s, t)"], "strided A: float32[n, m]"),
        (["(n, m), strides=(s, 1), offset_factor=1"], "pitched A: float32[n, m]"),
        (["(n, 4), strides=(4, 1)"], "A: float32[n, 4]"),
        (["(n, m), strides=(s, 1)"] * 2, "A: float32[n, m], B: float32[n, m]"),
    ],
)
def test_sizes_and_strides(buffers, expected):
    assert signature_of(declaring(*buffers)) == expected


@pytest.mark.parametrize(
    "buffers",
    [
        ["(4, 4), strides=(1, 4)"],
        ["(4,), elem_offset=2"],
        ["(n, 4), strides=(s, 1)", "(n, 8), strides=(s, 1)"],
    ],
)
def test_a_layout_that_cannot_be_said_is_refused(buffers):
    with pytest.raises(dlhub.ArgumentError, match="must be row-major"):
        signature_of(declaring(*buffers))


def test_a_signature_may_rename_narrow_and_add_defaults():
    given = (
        "x: float32[3, k], out y: float32[k*3], k: int32, alpha: float32 = 2.0, flip: bool = False"
    )
    assert signature_of(scale, given) == given


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("X: float32", "X: float64", "must agree with the TIR's 'X: float32"),
        ("X: float32", "X: T", "must agree"),
        ("[n, count]", "[n]", "must agree"),
        ("[n, count]", "[n, other]", "must agree"),
        ("[n*count]", "[n + count]", "must agree"),
        ("[n, count]", "[n, count] | None", "must agree"),
        (", flip: bool", "", "5 parameters, got 4"),
        ("out Y", "Y", "Declare it 'out Y'"),
        ("X:", "inout X:", "never writes"),
    ],
)
def test_a_signature_that_contradicts_the_tir_is_refused(old, new, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        signature_of(scale, signature_of(scale).replace(old, new))


def test_a_signature_cannot_make_an_update_out():
    @T.prim_func(s_tir=True)
    def double(X: T.Buffer((4,), "float32")):
        for i in range(4):
            X[i] = X[i] * 2.0

    with pytest.raises(dlhub.ArgumentError, match="Declare it 'inout x'"):
        signature_of(double, "out x: float32[4]")


def test_a_module_must_hold_one_function():
    @I.ir_module(s_tir=True)
    class Two:
        @T.prim_func(s_tir=True)
        def first(X: T.Buffer((1,), "int32")):
            X[0] = 1

        @T.prim_func(s_tir=True)
        def second(X: T.Buffer((1,), "int32")):
            X[0] = 2

    assert signature_of(tvm.IRModule({"only": Two["first"]})) == "out X: int32[1]"
    with pytest.raises(dlhub.ArgumentError, match="one PrimFunc, got 2"):
        signature_of(Two)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cdua", "Did you mean 'cuda'"),
        ({"kind": "llvm", "mcpu": "abacus"}, "unknown mcpu 'abacus'"),
        ({"kind": "llvm", "colour": 1}, "unknown target"),
        ("vulkan", "CPU or CUDA, got vulkan"),
        (3, "got int"),
    ],
)
def test_an_unknown_target_is_refused_at_once(target, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        signature_of(scale, target=target)
