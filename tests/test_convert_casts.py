"""`convert`'s `dtype=` and `out=`."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import dlhub
from support.arrays import (
    DTYPES,
    FRAMEWORKS,
    LAYOUTS,
    address,
    aligned,
    assert_same,
    filled,
    in_framework,
    make,
    values,
)

EVERY = (*DTYPES, "int4", "uint4", "float4_e2m1fn")


def kind(dtype):
    return 0 if dtype == "bool" else 1 if "int" in dtype else 3 if "complex" in dtype else 2


def by_numpy(x, dtype):
    with np.errstate(all="ignore"):
        return (x if np.can_cast(x.dtype, dtype, "unsafe") else x.astype("f8")).astype(dtype)


def assert_same_numbers(got, expected):
    """Bit for bit, but for what a NaN carries."""
    with np.errstate(all="ignore"):
        is_nan = expected != expected
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert ((got != got) == is_nan).all()
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes()


def samples(dtype):
    """Every value of a short type. Of a longer one, all sizes, and ties of the shorter floats."""
    item = np.dtype(dtype).itemsize
    if dtype == "bool" or "4" in dtype.replace("64", "").replace("e4", "").replace("m4", ""):
        return np.arange(2 if dtype == "bool" else 16, dtype="u1").view(dtype)
    if item <= 2:
        return np.arange(256**item, dtype=f"u{item}").view(dtype)
    random = np.random.default_rng(0).integers(0, 256, 4096 * item, "u1").view(dtype)
    if kind(dtype) == 1:
        return np.concatenate([random, random >> (np.arange(4096) % (8 * item)).astype(dtype)])
    with np.errstate(all="ignore"):
        short = [
            np.arange(0, 1 << 16).astype("u2").view(t).astype("f8") for t in ("f2", "bfloat16")
        ]
        ties = np.concatenate([(each[1:] + each[:-1]) / 2 for each in short] + [[65520]])[::3]
        near = [ties * (1 + step) for step in (0, 2**-23, -(2**-23), 2**-40)]
        return np.concatenate([random, *(each.astype(dtype) for each in near)])


@pytest.mark.parametrize("given", EVERY)
def test_every_cast_rounds_as_numpy_does_or_is_refused(given):
    x = samples(given)
    for wanted in EVERY:
        fitting = x
        if kind(wanted) < kind(given):
            with pytest.raises(dlhub.ExchangeError, match=f"x is {given}.*{wanted}, a lower kind"):
                dlhub.convert(x, "numpy", dtype=wanted)
            continue
        if kind(wanted) == kind(given) == 1:
            limits = ml_dtypes.iinfo(wanted)
            fits = np.array([limits.min <= int(each) <= limits.max for each in x[::7]])
            fitting = x[::7][fits]
            for misfit in x[::7][~fits][::499]:
                with pytest.raises(dlhub.ExchangeError, match=f"don't fit {wanted}. Choose a wid"):
                    dlhub.convert(np.append(fitting, misfit), "numpy", dtype=wanted)
        assert_same_numbers(
            dlhub.convert(fitting, "numpy", dtype=wanted), by_numpy(fitting, wanted)
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_a_cast_takes_any_layout_to_any_framework(target, layout):
    x, expected = make("numpy", layout, "int16")
    assert_same(dlhub.convert(x, target, dtype="float32"), expected.astype("f"))


@pytest.mark.parametrize("shape", [(700, 901), (3, 400_003), (65, 33, 129), (1_000_003,)])
def test_large_casts_between_two_strided_arrays(shape):
    x = np.random.default_rng(0).integers(-100, 100, shape)
    for source in (x, x.T, x[::-1], x[..., ::2], np.broadcast_to(x[:1], shape)):
        assert_same(dlhub.convert(source, "torch", dtype="f32"), source.astype("f"))
        out = np.zeros((*source.shape[::-1], 2), "i1")
        dlhub.convert(source, "numpy", dtype="int8", out=out[..., 0].T)
        assert (source == out[..., 0].T).all()
        assert not out[..., 1].any()
    x.flat[-1] = 128
    with pytest.raises(dlhub.ExchangeError, match="don't fit int8"):
        dlhub.convert(x.T, "numpy", dtype="int8")


@pytest.mark.parametrize("dtype", ["f32", np.float32, torch.float32, jnp.float32, np.dtype("f")])
def test_with_nothing_to_cast_the_array_is_shared(dtype):
    x = filled([1, 2])
    assert address(dlhub.convert(x, "torch", dtype=dtype, copy=False)) == address(x)


def test_in_a_container_only_arrays_of_its_own_kind_are_cast():
    batch = {"x": np.ones(2), "ids": np.arange(2), "mask": np.ones(2, bool), "z": np.ones(2, "D")}
    for dtype, changed in [("float32", "x"), ("uint8", "ids"), ("complex64", "z")]:
        result = dlhub.convert(batch, "numpy", dtype=dtype)
        assert [key for key in batch if result[key] is not batch[key]] == [changed]
        assert result[changed].dtype == dtype
    assert dlhub.convert(batch["ids"], "torch", dtype="float32").dtype == torch.float32


def test_a_cast_is_planned_like_any_copy():
    x = np.ones((4, 2)).T
    (step,) = dlhub.explain(x, "jax", dtype="bf16").steps
    assert (step.reason, step.bytes_copied) == ("float64 is cast to bfloat16", 64)
    with pytest.raises(dlhub.ExchangeError, match="copy=False: float64 is cast to float32"):
        dlhub.convert(x, "torch", dtype="f32", copy=False)
    with pytest.raises(dlhub.ExchangeError, match="x64 is off"):
        dlhub.convert(jnp.ones(2), "jax", dtype="float64")
    assert dlhub.convert(np.int8([1]), "jax", dtype="int64", narrow=True).dtype == "int32"
    with pytest.raises(dlhub.ArgumentError, match="one number, got float32x4"):
        dlhub.convert(x, "tvm", dtype="float32x4")
    with pytest.raises(dlhub.ExchangeError, match="NumPy has no float128"):
        dlhub.convert(x, "tvm", dtype="float128")


def test_arrays_that_have_no_view_or_are_packed_are_cast_too():
    assert dlhub.convert(np.ones(2, ">f8"), "torch", dtype="f16").tolist() == [1, 1]
    assert dlhub.convert(np.float64(3), "jax", dtype="f32") == 3
    x = np.float32([[0.5, 1, -6, 2]])
    for target in ("torch", "tvm", "jax"):
        packed = dlhub.convert(x, target, dtype="float4_e2m1fn")
        assert_same(dlhub.convert(packed, "numpy", dtype="float32"), x)
        assert_same(dlhub.convert(packed, "numpy", dtype="float32", out=np.zeros_like(x)), x)
    pairs = torch.zeros(1, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    dlhub.convert(x, "torch", dtype=pairs.dtype, out=pairs)
    assert_same(dlhub.convert(pairs, "numpy", dtype="float32"), x)


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("target", ["numpy", "torch", "tvm"])
def test_out_is_filled_and_returned_in_any_layout(source, target):
    for layout in ("contiguous", "transposed", "stepped", "offset", "0-d", "empty"):
        out, before = make(target, layout, "float32")
        x = np.arange(before.size, dtype="f").reshape(before.shape)
        assert dlhub.convert(in_framework(source, x), target, out=out) is out
        assert_same(out, x)


def test_out_may_have_no_view():
    swapped, lazy = np.zeros(2, ">f4"), torch.zeros(2, dtype=torch.complex64).conj()
    dlhub.convert(np.arange(2), "numpy", dtype="float32", out=swapped)
    dlhub.convert(np.complex64([1j, 2]), "torch", out=lazy)
    assert (swapped.tolist(), lazy.tolist()) == ([0, 1], [1j, 2])


def test_out_may_overlap_its_source_or_another():
    x = np.arange(9.0).reshape(3, 3)
    for source in (x.T, x[::-1], x):
        expected = source.copy()
        assert_same(dlhub.convert(source, "numpy", out=x), expected)
    a, b = np.zeros(2), np.ones(2)
    assert dlhub.explain([a, b], "numpy", out=[b, a]).bytes_copied == 64
    dlhub.convert([a, b], "numpy", out=[b, a])
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    wide = np.arange(4, dtype="i8")
    dlhub.convert(wide.view("i4")[::2], "numpy", dtype="i64", out=wide[::-1])
    assert wide.tolist() == [3, 2, 1, 0]


def test_out_takes_a_like_container_with_tied_arrays():
    weight, place = np.ones(2), torch.zeros(2)
    out = {"ids": (torch.zeros(1, dtype=torch.int64),), "a": place, "b": place}
    x = {"a": weight, "b": weight, "ids": [np.int64([7])], "note": "text"}
    assert dlhub.convert(x, "torch", dtype="float32", out=out) is out
    assert (place.tolist(), out["ids"][0].item()) == ([1, 1], 7)


class Twin:
    """A key that prints as every other does."""

    def __repr__(self):
        return "twin"


def keyed_by_jax(entry):
    cls = type("Keyed", (), {"__init__": lambda self, held: setattr(self, "held", held)})
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda node: ([(entry(key), x) for key, x in node.held.items()], list(node.held)),
        lambda keys, values: cls(dict(zip(keys, values, strict=True))),
    )
    return cls


def keyed_by_torch(entry):
    cls = type("Keyed", (), {"__init__": lambda self, held: setattr(self, "held", held)})
    torch.utils._pytree.register_pytree_node(
        cls,
        lambda node: (list(node.held.values()), list(node.held)),
        lambda values, keys: cls(dict(zip(keys, values, strict=True))),
        flatten_with_keys_fn=lambda node: ([(entry(k), x) for k, x in node.held.items()], None),
    )
    return cls


@pytest.mark.parametrize(
    "container",
    [
        lambda: dict,
        lambda: keyed_by_jax(jax.tree_util.DictKey),
        lambda: keyed_by_torch(torch.utils._pytree.MappingKey),
    ],
    ids=["dict", "jax", "torch"],
)
def test_out_is_matched_by_equal_keys_however_they_print(container):
    cls, a, b = container(), Twin(), Twin()
    out = {b: torch.zeros(1), np.str_("c"): torch.zeros(1), a: torch.zeros(1)}
    given = {a: np.float32([1]), b: np.float32([2]), "c": np.float32([3])}
    assert len(dlhub.explain([cls(given)], "torch", out=[cls(out)]).steps) == 3
    dlhub.convert([cls(given)], "torch", out=[cls(out)])
    assert [out[key].item() for key in given] == [1, 2, 3]
    with pytest.raises(dlhub.ArgumentError, match=r"none at out\[twin\].*keys that are equal"):
        dlhub.convert(cls({a: np.float32([4])}), "torch", out=cls({b: out[b]}))
    assert out[b].item() == 2


def test_out_is_refused_where_a_container_gives_two_arrays_one_name():
    cls, out = keyed_by_jax(str), {Twin(): torch.zeros(1), Twin(): torch.zeros(1)}
    with pytest.raises(dlhub.ArgumentError, match="a key for each array, got two"):
        dlhub.convert(cls({key: np.float32([1]) for key in out}), "torch", out=cls(out))


def test_autograd_is_told_of_the_write():
    leaf = torch.ones(2, requires_grad=True)
    saved = torch.ones(2)
    product = (leaf * saved).sum()
    dlhub.convert(filled([2, 3]), "torch", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(dlhub.ExchangeError, match="out is tracked by torch"):
        dlhub.convert(filled([2, 3]), "torch", out=leaf)
    with torch.no_grad():
        assert dlhub.convert(filled([2, 3]), "torch", out=leaf).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        (np.zeros(3, "i8"), {}, r"out\[1\] must be int64\[2\] like x\[1\], got int64\[3\]"),
        (np.zeros(2, "i4"), {}, "got int32.*pass dtype='int32'"),
        (np.broadcast_to(np.int64(0), 2), {}, r"out\[1\] must be writable.*read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(2, "i8"), strides=[0]), {}, "overlaps itself"),
        (torch.zeros(2, dtype=torch.int64), {}, "must be an array of numpy.*got a Tensor"),
        (np.zeros(2, "i1"), {"dtype": "int8"}, r"x\[1\] has int64 values that don't fit int8"),
        (np.zeros(4, "i8")[::2], {"contiguous": True}, "doesn't lie as contiguous="),
        (np.zeros(2, "i8"), {"copy": False}, "copy=False: out= is filled"),
        (None, {}, r"one at x\[1\] and none at out\[1\]"),
    ],
)
def test_a_refused_out_is_left_as_it_was(out, options, message):
    first = aligned(2)
    with pytest.raises(dlhub.Error, match=message):
        dlhub.convert([filled([1, 2]), np.int64([1, 300])], "numpy", out=[first, out], **options)
    assert not first.any()
    assert out is None or not values(out).any()


def test_out_is_refused_if_immutable_or_written_twice():
    with pytest.raises(dlhub.ExchangeError, match="read-only"):
        dlhub.convert(filled([1]), "jax", out=jnp.zeros(1))
    out = np.zeros(3)
    with pytest.raises(dlhub.ExchangeError, match=r"out\[0\] and out\[1\] are both written"):
        dlhub.convert([np.ones(2), np.ones(2)], "numpy", out=[out[:2], out[1:]])
