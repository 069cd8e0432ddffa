"""Dtypes, promotion and constants."""

import copy
import itertools
import math
import random

import numpy as np
import pytest

from treadle.ir.dtype import ALL_DTYPES, Constant, dtypes, promote, to_dtype
from treadle.support.errors import DTypeError

INTEGERS = [dtype for dtype in ALL_DTYPES if dtype.is_integer]
FLOATS = [dtype for dtype in ALL_DTYPES if dtype.is_float]


def test_promotion_is_an_upper_bound_whatever_the_order():
    for first, second in itertools.product(ALL_DTYPES, repeat=2):
        joined = promote(first, second)
        assert joined is promote(second, first) is promote(joined, first) is promote(joined, second)
    # uint64 with a signed integer is a float of no particular width, which a named dtype cannot stand for.
    for a, b, c in itertools.product(set(ALL_DTYPES) - {dtypes.uint64}, repeat=3):
        assert promote(promote(a, b), c) is promote(a, promote(b, c))


def test_integers_promote_as_in_numpy_but_meet_floats_at_the_floats_width():
    for first, second in itertools.product([dtypes.bool, *INTEGERS], repeat=2):
        expected = np.promote_types(first.numpy, second.numpy)
        assert promote(first, second).numpy == (np.float32 if expected.kind == "f" else expected)
    for integer, floating in itertools.product([dtypes.bool, *INTEGERS], FLOATS):
        assert promote(integer, floating) is floating
    assert promote(dtypes.float16, dtypes.bfloat16) is dtypes.float32
    assert promote(dtypes.float32, dtypes.float64) is dtypes.float64


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_like_numpy(dtype):
    rng = random.Random(0)
    values = [rng.randrange(-(1 << 63), 1 << 63) >> rng.randrange(64) for _ in range(200)]
    assert [dtype.convert(value) for value in values] == np.array(values).astype(dtype.numpy).tolist()
    assert (dtype.min, dtype.max) == (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_like_numpy(dtype):
    values = [0.1, -0.0, 255, 257, 2049, 1e5, -1e300, 1e-42, math.inf, math.nan]
    with np.errstate(over="ignore"):
        expected = np.array(values).astype(dtype.numpy).astype(np.float64).tolist()
    assert [repr(dtype.convert(value)) for value in values] == [repr(value) for value in expected]


def test_constants_tell_zeros_apart_and_nan_equals_itself():
    def of(value):
        return Constant.of(value, dtypes.float32)

    assert of(0.0) is not of(-0.0)
    assert of(math.nan) is of(math.nan)
    assert of(1) is of(1.0) is not Constant.of(1, dtypes.float64)
    assert [Constant.of(300, dtype).value for dtype in (dtypes.bool, dtypes.uint8, dtypes.half)] == [True, 44, 300.0]


def test_every_spelling_gives_the_one_dtype():
    for dtype in ALL_DTYPES:
        spellings = [dtype.name, dtype.name.upper(), dtype.numpy, dtype.numpy.type, copy.deepcopy(dtype)]
        assert all(to_dtype(spelling) is dtype for spelling in spellings)
    assert [to_dtype(kind) for kind in (bool, int, float)] == [dtypes.bool, dtypes.int32, dtypes.float32]


@pytest.mark.parametrize("unknown", ["float8", np.clongdouble, 3, None])
def test_an_unknown_dtype_lists_the_known_ones(unknown):
    with pytest.raises(DTypeError, match=r"unsupported dtype .* bfloat16"):
        to_dtype(unknown)
