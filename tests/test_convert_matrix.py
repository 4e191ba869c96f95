"""Framework x layout x dtype x target x options, against an oracle that doesn't use DLPack."""

import ctypes
import gc
import itertools

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dlhub
from support import arrays
from support.arrays import DTYPES, FRAMEWORKS, LAYOUTS, address, assert_same, make, values


def may_share(source, target, layout, dtype, readonly=False, contiguous=None, align=None):
    """The rules of docs/arrays.md, written out again."""
    shape, strides, offset = LAYOUTS[layout]
    if source == "jax":
        strides, offset = np.empty(shape, "u1").strides, 0
    moving = [(stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1]

    def is_packed(axes):
        return all(s == np.prod([n for _, n in axes[i + 1 :]]) for i, (s, _) in enumerate(axes))

    if contiguous or (contiguous is None and target in ("jax", "tvm")):
        order = is_packed(moving)
    elif target == "jax":
        order = is_packed(sorted(moving, reverse=True))
    else:
        order = target != "torch" or all(stride >= 0 for stride, _ in moving)
    wanted = 64 if target == "jax" else align or (64 if target == "tvm" else 1)
    protected = source == "jax" and target in ("torch", "tvm") and not readonly
    return order and offset * np.dtype(dtype).itemsize % wanted == 0 and not protected


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_every_ordinary_array_arrives_or_is_refused_for_its_dtype(source, target):
    for layout, dtype in itertools.product(LAYOUTS, DTYPES):
        if not arrays.can_make(source, layout, dtype):
            continue
        array, expected = make(source, layout, dtype)
        if not arrays.has_dtype(target, dtype):
            with pytest.raises(dlhub.ExchangeError, match=dtype):
                dlhub.convert(array, target)
            continue
        result = dlhub.convert(array, target)
        if expected.size:
            shared = address(result) == address(array)
            assert shared == may_share(source, target, layout, dtype), (layout, dtype)
        del array
        assert arrays.framework_of(result) == target
        assert_same(result, expected)


@settings(max_examples=1500)
@given(
    source=st.sampled_from(FRAMEWORKS),
    target=st.sampled_from(FRAMEWORKS),
    layout=st.sampled_from([name for name in LAYOUTS if name != "empty"]),
    dtype=st.sampled_from(DTYPES),
    copy=st.sampled_from([None, False, True]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "readonly": st.booleans(),
            "contiguous": st.booleans(),
            "align": st.sampled_from([1, 16, 64]),
        },
    ),
)
def test_options_decide_sharing_and_explain_agrees(source, target, layout, dtype, copy, options):
    with jax.enable_x64(True):
        assume(arrays.can_make(source, layout, dtype) and arrays.has_dtype(target, dtype))
        array, expected = make(source, layout, dtype)
        shares = not copy and may_share(source, target, layout, dtype, **options)
        if copy is False and not shares:
            for operation in (dlhub.convert, dlhub.explain):
                with pytest.raises(dlhub.ExchangeError, match="copy=False"):
                    operation(array, target, copy=False, **options)
            return
        plan = dlhub.explain(array, target, copy=copy, **options)
        result = dlhub.convert(array, target, copy=copy, **options)

    assert_same(result, expected)
    assert (address(result) == address(array)) == shares
    assert (plan.copies, plan.bytes_copied) == (not shares, 0 if shares else expected.nbytes)
    assert (result is array) == (shares and source == target)
    assert address(result) % options.get("align", 1) == 0
    if options.get("contiguous"):
        assert dlhub.view(result).contiguous
    if "jax" not in (source, target):  # JAX may cache what it has read
        first_byte = ctypes.c_uint8.from_address(address(array))
        first_byte.value ^= 1
        assert values(result).tobytes() == (values(array) if shares else expected).tobytes()


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FRAMEWORKS, 2)))
def test_a_result_outlives_its_source(source, target):
    expected = np.arange(1 << 18, dtype=np.float32)
    result = dlhub.convert(arrays.in_framework(source, expected), target, readonly=True)
    gc.collect()
    litter = [arrays.in_framework(source, -expected) for _ in range(4)]
    assert_same(result, expected)
    assert len(litter) == 4
