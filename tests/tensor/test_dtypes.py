"""Integer arithmetic, casts and promotion, for every dtype."""

import math
import operator
import subprocess
import sys

import numpy as np
import pytest
from tensor.oracle import EVERY_DTYPE, FLOATS, SIGNED, UNSIGNED, assert_same, realized

from treadle import Tensor, Variable, dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edge_values(dtype):
    edges = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, dtype.max - 1, dtype.max]
    edges += [-1, -2, -7, dtype.min, dtype.min + 1] if dtype.min else []
    drawn = np.random.default_rng(0).integers(dtype.min, dtype.max, 5, dtype.numpy)
    return np.concatenate([np.array(edges, dtype.numpy), drawn])


def wrapped(number, dtype):
    return (number - dtype.min) % 2**dtype.bits + dtype.min


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED, ids=str)
def test_integer_arithmetic_is_pythons_but_wraps(dtype):
    first, second = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    shared = ["add", "sub", "mul", "and_", "or_", "xor", "lt", "le", "eq", "ne"]
    table = {
        **{name: (getattr(operator, name),) * 2 for name in shared},
        "neg": (lambda x, _: -x,) * 2,
        "abs": (lambda x, _: abs(x),) * 2,
        "invert": (lambda x, _: ~x,) * 2,
        "by constants": (lambda x, _: x // 7 + x % 8 + x // 4,) * 2,
        "overflow": (lambda x, _: x + 1 > x, lambda a, _: a != dtype.max),
        "maximum": (Tensor.maximum, max),
        "minimum": (Tensor.minimum, min),
        "//": (operator.floordiv, lambda a, b: b and a // b),
        "%": (operator.mod, lambda a, b: b and a % b),
        "trunc": (lambda x, y: x.div(y, "trunc"), lambda a, b: b and truncated(a, b)),
        "fmod": (Tensor.fmod, lambda a, b: b and a - truncated(a, b) * b),
        "<<": (operator.lshift, lambda a, b: a << (b if 0 <= b < 64 else 64)),
        ">>": (operator.rshift, lambda a, b: a >> (b if 0 <= b < 64 else 64)),
    }
    x, y = Tensor(first), Tensor(second)
    for name, result in realized({name: ours(x, y) for name, (ours, _) in table.items()}).items():
        expected = [wrapped(table[name][1](a, b), dtype) for a, b in zip(first.tolist(), second.tolist())]
        assert result.tolist() == expected, name


def test_division_by_a_constant_zero_or_minus_one_does_not_signal():
    x = Tensor([-(2**31), -5, 0, 9])
    assert Tensor.stack(x // 0, x % 0, x // -1, x % -1).tolist() == [[0] * 4, [0] * 4, [-(2**31), 5, 0, -9], [0] * 4]


def test_bool_arithmetic_is_logic():
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    x, y = Tensor(a), Tensor(b)
    results = Tensor.stack(x + y, x * y, x ^ y, ~x, x < y, x >= y, x == y, x.maximum(y), x.minimum(y))
    assert_same(results, [a + b, a * b, a ^ b, ~a, a < b, a >= b, a == b, a | b, a & b])
    assert (x @ y).item() is True


def converted(values, dtype):
    if values.dtype.kind in "fV" and dtype.is_integer:
        clipped = [
            0 if math.isnan(each) else min(max(each, dtype.min), dtype.max) for each in values.astype(float).tolist()
        ]
        return np.array([int(each) for each in clipped], dtype.numpy)
    return (values.astype(float) if values.dtype.kind == "V" else values).astype(dtype.numpy)


@pytest.mark.parametrize("source", EVERY_DTYPE, ids=str)
def test_cast_to_every_dtype(source):
    if source.is_float:
        sizes = [
            0,
            0.4,
            0.99,
            1,
            2.5,
            127.5,
            128,
            255.9,
            256,
            257,
            2049,
            65519,
            65520,
            2**31,
            2**32,
            2**63,
            2**64,
            1e-7,
        ]
        sizes += [1e-40, 3.4e38, 1e300, math.inf, math.nan]
        values = np.array([*sizes, *(-float(size) for size in sizes)], float).astype(source.numpy)
    else:
        values = edge_values(source) if source.is_integer else np.array([True, False, True])
    x = Tensor(values)
    for dtype, result in realized({dtype: x.cast(dtype) for dtype in EVERY_DTYPE}).items():
        assert result.numpy().dtype == dtype.numpy
        assert_same(result, converted(values, dtype), str(dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_16_bit_float_widens_exactly_and_ties_round_to_even(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    wide = values.astype(np.float32)
    assert_same(Tensor(values).float(), wide)
    ties = wide / 2 + np.roll(wide, 1) / 2
    assert_same(Tensor(ties).cast(dtype), ties.astype(dtype.numpy))


def test_lossy_casts_are_kept():
    x = Tensor([300.7, -1.5, 2.0**24 + 2])
    assert x.int().float().tolist() == [300, -1, 2**24 + 2]
    assert x.int().cast("uint8").int().tolist() == [44, 255, 2]
    assert x.bool().float().tolist() == [1, 1, 1]


PROMOTIONS = """bool int8 int8; uint8 int8 int16; uint16 int8 int32; uint32 int32 int64; uint8 uint32 uint32;
    uint64 int8 float32; int64 float16 float16; uint64 bfloat16 bfloat16; float16 bfloat16 float32;
    int32 float32 float32; bfloat16 float64 float64; bool uint64 uint64"""


@pytest.mark.parametrize("row", PROMOTIONS.split(";"), ids=lambda row: "-".join(row.split()))
def test_promotion_follows_the_lattice(row):
    x, y, expected = (Tensor.ones(1, dtype=name) for name in row.split())
    assert (x + y).dtype is (y * x).dtype is x.cat(y).dtype is (x @ y).dtype is expected.dtype


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_python_numbers_do_not_widen_their_own_kind(dtype):
    x = Tensor.ones(2, dtype=dtype)
    assert (x * True).dtype is dtype
    assert (x + 1).dtype is (x + Variable("n", 0, 9).bind(1)).dtype is (dtypes.int32 if dtype is dtypes.bool else dtype)
    assert (x + 1.0).dtype is (x / 2).dtype is x.exp().dtype is (dtype if dtype.is_float else dtypes.float32)
    assert x.argmax().dtype is dtypes.int32


def test_integers_beyond_a_dtype_compare_as_themselves():
    x = Tensor([0, 44, 255], dtype="uint8")
    assert Tensor.stack(x == 300, x < 300, x > -1).tolist() == [[False] * 3, [True] * 3, [True] * 3]


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint8, dtypes.int32, dtypes.uint64], ids=str)
def test_integer_reductions_widen_to_32_bits_and_wrap(dtype):
    values = np.random.default_rng(3).integers(dtype.min, dtype.max, (3, 301), dtype.numpy)
    wide = dtype.numpy if dtype.bits >= 32 else np.dtype(f"{dtype.numpy.kind}4")
    x = Tensor(values)
    assert x.sum().dtype.numpy == wide
    assert_same(x.sum(1), values.sum(1, wide))
    assert_same(x.max(1), values.max(1))
    assert_same(x.min(0), values.min(0))


def test_the_package_for_bfloat16_is_imported_only_on_first_use():
    code = "import sys, treadle; print('ml_dtypes' in sys.modules, treadle.dtypes.bfloat16.numpy)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["False", "bfloat16"]
