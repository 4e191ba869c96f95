"""The signature language."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlhub
from dlhub._signatures.parser import parse_signature


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a: float32[m, k], b: float32[k, n], out c: float32[m, n]",
        "inout x: float32[n], alpha: float32 = 1.0, y: float32[]",
        "x: T[*s], out y: T[*s], z: U[b, *_, 3]",
        "x: float32[2*n, _], out y: float32[n + 1, (n - 1)//2, n - (m - 1), n*(m//2)]",
        "strided a: float16[m, n], inout pitched kv: float16[p, h, d]",
        "cpu indptr: int32[n], bias: float32[n] | None, count: int8 | None = -3",
        'mode: str = "it\'s\\n\\x00", s: stream, plan: any, flag: bool = True, top: float32 = -inf',
        "out out: bool[n], cpu: float32x4[n], größe: uint64 = 18446744073709551615",
    ],
)
def test_the_printed_form_parses_back(text):
    assert str(parse_signature(text)) == text


def test_ordinary_spellings_mean_the_same():
    spelled = " OUT  y :F32 [ n+1 , ] ,\n bias: Float32[n] = none, alpha: double = 2, m: STR,"
    plain = "out y: float32[n + 1], bias: float32[n] | None, alpha: float64 = 2.0, m: str"
    assert parse_signature(spelled) == parse_signature(plain)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x", "expected ':' and a type after x"),
        ("x: flaot32[n]", "unknown dtype 'flaot32'. Did you mean 'float32'"),
        ("x: f32[n", "expected ',' or ']' after a size, got the end"),
        ("x: f32[n] y: f32[n]", "expected ',' before the next parameter, got 'y'"),
        ("x: f32[n / 2]", "got '/'"),
        ("x: f32[n ** 2]", "expected a size"),
        ("x: f32[-1]", "expected a size"),
        ("x: f32[1.5]", "a whole number"),
        ("x: f32[n // 0]", "divided by zero"),
        ("x: f32[_ + 1]", "'_' is any size"),
        ("x: f32[*a, *b]", r"one '\*'"),
        ("x: f32[__import__('os')]", "expected ',' or ']'"),
        ("output x: f32[n]", "Did you mean 'out'"),
        ("out inout x: f32[n]", "contradicts"),
        ("out x: f32", "only an array can be out"),
        ("x: complex64", "a scalar must be"),
        ("x: f32[n], x: f32[n]", "two parameters are named x"),
        ("x: f32[s], y: f32[*s]", "s is both a size and a run of axes"),
        ("n: f32, y: f32[n]", "n is both a float32 parameter and a size"),
        ("x: int8 = 300", "default of x must be int8, from -128 to 127"),
        ("x: int8 = 1.5", "converts no scalar"),
        ("x: f32[n] = 0", "only default"),
        ("x: str = 3", "quoted string"),
        (f"x: f32[{'9' * 5000}]", r"below 2\*\*63"),
        (f"x: f32[{'(' * 5000}n]", "64 terms"),
        (f"x: f32[{'n+' * 5000}n]", "64 terms"),
        (f"x: f32[{'1,' * 65}]", "64 axes"),
        (",".join(f"x{i}: any" for i in range(257)), "256 parameters"),
        ("x" * 10**6, "16384 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_signatures_teach(text, message):
    with pytest.raises(dlhub.ArgumentError, match=message):
        parse_signature(text)


def test_an_error_points_at_its_place():
    with pytest.raises(dlhub.ArgumentError) as caught:
        parse_signature("x: f32[n; m]")
    assert str(caught.value).splitlines()[1:] == ["  x: f32[n; m]", "          ^"]


PIECES = [*"[](),:*+-=|_'\\ nTx²٣", "//", "0", "1e999", "out ", "f32", "i8", "str", "any", "None"]
SEEDS = ["x: f32[2*n, _]", "out y: T[*s]", "a: i8 = -3", "m: str = 'a'", "b: f32[n] | None"]


@settings(max_examples=3000)
@given(
    st.lists(st.sampled_from(SEEDS), max_size=3, unique=True).map(", ".join),
    st.lists(
        st.tuples(
            st.integers(0, 40), st.integers(0, 2), st.sampled_from(PIECES) | st.text(max_size=2)
        ),
        max_size=3,
    ),
)
@pytest.mark.slow
def test_fuzzed_text_is_refused_or_round_trips(text, edits):
    for at, dropped, piece in edits:
        text = text[:at] + piece + text[at + dropped :]
    signature = None
    with contextlib.suppress(dlhub.ArgumentError):
        signature = parse_signature(text)
    assert signature is None or parse_signature(str(signature)) == signature
