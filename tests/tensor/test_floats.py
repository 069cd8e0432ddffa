"""Floats follow IEEE: special values, rounding, and the accuracy of functions and long sums."""

import math
import operator

import mpmath
import numpy as np
import pytest
import torch
from tensor.oracle import FLOATS, assert_close, assert_same, normal, realized

from treadle import Tensor, dtypes

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 1e-3, 60000.0]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same_bits(tensor, expected, name=""):
    """As `assert_same`, and zeros have the same sign."""
    expected = np.asarray(expected).astype(tensor.dtype.numpy)
    assert_same(tensor, expected, name)
    is_zero = expected == 0
    np.testing.assert_array_equal(np.signbit(tensor.numpy()[is_zero]), np.signbit(expected[is_zero]), err_msg=name)


def pairs(dtype):
    """Every pair of special values, then random ones."""
    grids = np.meshgrid(SPECIAL, SPECIAL)
    return [np.append(grid, normal(100, seed=seed) * 9).astype(dtype.numpy) for seed, grid in enumerate(grids)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_is_correctly_rounded(dtype):
    a, b = pairs(dtype)
    x, y, a, b = Tensor(a), Tensor(b), a.astype(float), b.astype(float)
    table = {
        "add": (x + y, a + b), "sub": (x - y, a - b), "mul": (x * y, a * b), "div": (x / y, a / b), "neg": (-x, -a),
        "abs": (abs(x), abs(a)), "sqrt": (x.sqrt(), np.sqrt(a)), "floor": (x.floor(), np.floor(a)),
        "ceil": (x.ceil(), np.ceil(a)), "trunc": (x.trunc(), np.trunc(a)), "round": (x.round(), np.rint(a)),
        "fmod": (x.fmod(y), np.fmod(a, b)), "copysign": (x.copysign(y), np.copysign(a, b)),
    }  # fmt: skip
    for name, result in realized({name: pair[0] for name, pair in table.items()}).items():
        assert result.dtype is dtype
        assert_same_bits(result, table[name][1], name)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_wins_extremes_and_loses_comparisons(dtype):
    a, b = pairs(dtype)
    x, y, a, b = Tensor(a), Tensor(b), a.astype(float), b.astype(float)
    table = {
        "maximum": (x.maximum(y), np.maximum(a, b)), "minimum": (x.minimum(y), np.minimum(a, b)),
        "relu": (x.relu(), np.maximum(a, 0)), "clip": (x.clip(-1, 2), a.clip(-1, 2)), "isnan": (x.isnan(), np.isnan(a)),
        "isinf": (x.isinf(), np.isinf(a)), "isfinite": (x.isfinite(), np.isfinite(a)), "not <": (~(x < y), ~(a < b)),
    }  # fmt: skip
    for name in ["lt", "le", "gt", "ge", "eq", "ne"]:
        table[name] = getattr(operator, name)(x, y), getattr(operator, name)(a, b)
    for name, result in realized({name: pair[0] for name, pair in table.items()}).items():
        assert_same(result, table[name][1], name)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_floor_division_and_powers_of_special_values(dtype):
    a, b = pairs(dtype)
    x, y = Tensor(a), Tensor(b)
    results = realized({"//": x // y, "%": x % y, "**": x**y})
    for name, expected in {"//": a // b, "%": a % b, "**": a**b}.items():
        assert_close(results[name], expected, rtol=5e-7, atol=1e-44, name=name)


def test_identities_that_fail_for_special_values_are_not_used():
    a = np.array([*SPECIAL, 1 + 2**-20, 1e30], np.float32)
    identities = {
        "x * 0": lambda x: x * 0, "x - x": lambda x: x - x, "x / x": lambda x: x / x, "x + 0": lambda x: x + 0,
        "0 - x": lambda x: 0 - x, "0 / x": lambda x: 0 / x, "x + big - big": lambda x: x + 1e8 - 1e8,
        "x * big / big": lambda x: x * 2.0**100 / 2.0**100, "x / 3": lambda x: x / 3,
    }  # fmt: skip
    x = Tensor(a)
    results = realized(
        {**{name: each(x) for name, each in identities.items()}, "half": x.half().float(), "bf16": x.bfloat16().float()}
    )
    for name, each in identities.items():
        assert_same_bits(results[name], each(a), name)
    assert_same_bits(results["half"], a.astype(np.float16))
    assert_same_bits(results["bf16"], a.astype(dtypes.bfloat16.numpy))


FUNCTIONS = ["exp", "exp2", "log", "log2", "log10", "rsqrt", "sin", "cos", "tan", "asin", "acos", "atan", "tanh",
             "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "sigmoid", "expm1", "log1p", "erfc"]  # fmt: skip


def ulps(result, exact):
    """How many units in the last place each result is from `exact`. Infinities and NaN must agree."""
    actual = result.numpy()
    rounded = exact.astype(actual.dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    return np.where(is_finite, np.abs(actual - exact) / np.spacing(np.abs(rounded)), 0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_function_is_within_4_ulp(name):
    rng = np.random.default_rng(1)
    any_bits = rng.integers(0, 2**32, 8000, np.uint32).view(np.float32)
    near_zeros = np.arange(1, 1000) * (math.pi / 2), 1 + normal(1000) * 1e-4
    ranges = (rng.uniform(-limit, limit, 4000) for limit in (1, 8, 110))
    a = np.concatenate([SPECIAL, any_bits, *near_zeros, *ranges]).astype(np.float32)
    errors = ulps(getattr(Tensor(a), name)(), getattr(torch.from_numpy(a).double(), name)().numpy())
    assert errors.max() <= 4, f"at {a[np.argmax(errors)]!r}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "oracle"), [("atan2", np.arctan2), ("hypot", np.hypot)])
def test_function_of_two_floats_is_within_4_ulp(name, oracle, dtype):
    any_bits = np.random.default_rng(1).integers(0, 256, (2, 32000), np.uint8).view(dtype)
    alike = any_bits[0] * normal(*any_bits.shape).astype(dtype)
    a, b = np.concatenate([pairs(dtypes.float32), any_bits, alike], 1, dtype=dtype) * dtype(1)
    result, exact = getattr(Tensor(a), name)(Tensor(b)), oracle(a.astype(float), b.astype(float))
    assert ulps(result, exact).max() <= 4
    np.testing.assert_array_equal(np.signbit(result.numpy()[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["lgamma", "digamma", "erfinv"])
def test_special_function_is_within_8_ulp_where_it_is_well_conditioned(name, dtype):
    rng = np.random.default_rng(1)
    ranges = [rng.uniform(-limit, limit, 500) for limit in (1, 4, 14)]
    near_one = 1 - 2 ** rng.uniform(-53, 0, 200)
    a = np.concatenate([SPECIAL, 2 ** rng.uniform(-120, 120, 400), near_one, near_one + 1, *ranges]).astype(dtype)
    exact = getattr(torch.from_numpy(a).double(), name)().numpy()
    if name == "digamma":  # PyTorch's own is many ulp out, above all just below a pole.
        exact[np.isfinite(exact)] = [mpmath.digamma(each) for each in a[np.isfinite(exact)].tolist()]
    # Terms of size 1 or more cancel beside digamma's positive zero, and where a negative argument is reflected.
    floor = {"lgamma": np.where(a < 0, 4, 0), "digamma": np.where(a < 0, 4, 1), "erfinv": 0}[name]
    share = np.abs(exact) / np.maximum(np.abs(exact), floor)
    errors = ulps(getattr(Tensor(a), name)(), exact) * np.nan_to_num(share, nan=1)
    assert errors.max() <= 8, f"at {a[np.argmax(errors)]!r}"


def test_whole_powers_of_two_are_exact():
    exponents = np.arange(-160, 135)
    with np.errstate(over="ignore"):
        expected = np.ldexp(np.float32(1), exponents)
    np.testing.assert_array_equal(Tensor(exponents.astype(np.float32)).exp2().numpy(), expected)


@pytest.mark.parametrize(("dtype", "least", "beyond"), [(np.float32, -149, 128), (np.float64, -1074, 1024)])
def test_logarithms_of_powers_of_two_are_exact(dtype, least, beyond):
    exponents = np.arange(least, beyond)
    assert_same(Tensor(np.ldexp(dtype(1), exponents)).log2(), exponents)


@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 37), (np.float64, 307)])
def test_logarithms_of_powers_of_ten_are_exact(dtype, most):
    exponents = np.arange(-most, most + 1)
    assert_same(Tensor(np.array([float(f"1e{each}") for each in exponents], dtype)).log10(), exponents)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainder_is_exact_for_quotients_of_any_size(dtype):
    rng = np.random.default_rng(3)
    # Sorted, so that whole vectors have short quotients. Dividends next to a multiple make the quotient round up.
    quotients = np.sort(np.rint(np.exp2(rng.uniform(-2, 60, 20_000))))
    divisors = (normal(20_000) * np.exp2(rng.integers(-140, 40, 20_000))).astype(dtype)
    dividends = np.nextafter((quotients * divisors).astype(dtype), rng.choice([-np.inf, np.inf], 20_000).astype(dtype))
    assert_same_bits(Tensor(dividends).fmod(Tensor(divisors)), np.fmod(dividends, divisors))


def test_powers_of_a_constant_are_within_4_ulp():
    doublings = np.random.default_rng(3).uniform(-160, 135, 9000)
    for base in np.float32([math.e, 0.9, 1 + 2**-23, 3e38, 1e-40]).tolist():
        exponent = np.concatenate([SPECIAL, doublings / math.log2(base), doublings / 100]).astype(np.float32)
        with np.errstate(over="ignore"):
            assert ulps(base ** Tensor(exponent), base ** exponent.astype(float)).max() <= 4, base


def test_small_powers_of_a_constant_are_exact_where_they_can_be():
    exponents = Tensor([0.0, 1.0, 2.0, 3.0, 7.0])
    assert (10**exponents).tolist() == [1, 10, 100, 1000, 1e7]
    assert (0.9**exponents).tolist()[:2] == [1, np.float32(0.9)]


def test_float32_power_is_within_4_ulp():
    rng = np.random.default_rng(2)
    base, exponent = np.exp(rng.uniform(-5, 5, 9000)).astype(np.float32), normal(9000) * 10
    assert ulps(Tensor(base) ** Tensor(exponent), base.astype(float) ** exponent.astype(float)).max() <= 4


@pytest.mark.parametrize(
    ("dtype", "rtol"), [(dtypes.float16, 2**-10), (dtypes.bfloat16, 2**-7), (dtypes.float64, 1e-14)], ids=str
)
def test_functions_keep_the_precision_of_other_floats(dtype, rtol):
    a = np.append(SPECIAL, normal(300) * 4).astype(dtype.numpy)
    x, exact = Tensor(a), torch.from_numpy(a.astype(float))
    names = ["exp", "log", "sin", "cos", "atan", "tanh", "erf", "sigmoid"]
    for name, result in realized({name: getattr(x, name)() for name in names}).items():
        assert result.dtype is dtype
        expected = getattr(exact, name)().numpy().astype(dtype.numpy)
        assert_close(result, expected, rtol, atol=2**-24 if dtype is dtypes.float16 else 0, name=name)


def test_reductions_propagate_nan_and_infinity():
    a = normal(6, 37)
    a[0, 36], a[1, [3, 20]], a[2, 5], a[3], a[4, [7, 30]] = (
        math.nan,
        math.nan,
        math.inf,
        -math.inf,
        [math.inf, -math.inf],
    )
    x, theirs = Tensor(a), torch.from_numpy(a)
    assert_same(x.max(1), a.max(1))
    assert_same(x.min(1), a.min(1))
    for name in ["sum", "argmax", "argmin", "softmax", "logsumexp", "cumsum"]:
        assert_close(getattr(x, name)(1), getattr(theirs, name)(1), name=name)


def test_values_that_are_not_chosen_do_not_leak():
    a = normal(4, 19)
    a[1] = math.nan
    x = Tensor(a)
    assert_close(x[Tensor([0, 3, 2])].sum(0), a[[0, 3, 2]].sum(0))
    assert_close(x.isnan().where(0, x).sum(0), np.nansum(a, 0))
    assert_close(x.cumsum(0)[0], a[0])
    assert_same(x.triu(5), np.triu(a, 5))


def test_padding_with_zeros_still_multiplies_infinity():
    padded = Tensor([1.0, 2.0]).pad((0, 1))
    assert_same(padded * Tensor([1.0, 1.0, math.inf]), [1, 2, math.nan])
    assert_same(1 / padded, [1, 0.5, math.inf])


@pytest.mark.parametrize("shape", [(2**22,), (2**22, 2), (2, 2**22)], ids=str)
def test_long_sum_stays_accurate(shape):
    x = Tensor(np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(x.sum(shape.index(2**22)).numpy(), float(np.float32(0.1)) * 2**22, rtol=1e-5)


@pytest.mark.parametrize("shape", [(10**6,), (3, 5000), (5000, 3)], ids=str)
def test_long_product_stays_accurate(shape):
    a, axis = np.random.default_rng(4).uniform(0.9999, 1.0001, shape).astype(np.float32), np.argmax(shape).item()
    assert_close(Tensor(a).prod(axis), a.prod(axis, np.float64), rtol=1e-7, atol=0)


def test_long_products_means_and_running_sums_stay_accurate():
    x, tenth = Tensor(np.full(2**22, 0.1, np.float32)), float(np.float32(0.1))
    assert (x @ x).item() == pytest.approx(tenth**2 * 2**22, rel=1e-5)
    assert Tensor.full(2**22, 0.1).mean().item() == pytest.approx(tenth, rel=1e-5)
    assert x.cumsum()[-1].item() == pytest.approx(tenth * 2**22, rel=1e-5)


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_16_bit_floats_accumulate_in_float32(dtype):
    a, b = (np.abs(normal(*shape)).astype(dtype.numpy) for shape in [(3, 5000), (5000, 5)])
    x, y, a, b = Tensor(a), Tensor(b), a.astype(float), b.astype(float)
    for result, exact in [(x.sum(1), a.sum(1)), (x @ y, a @ b), ((x * 100).mean(1), a.mean(1) * 100)]:
        assert result.dtype is dtype
        assert_close(result, exact, rtol=2**-8 if dtype is dtypes.bfloat16 else 2**-11)
    assert_close(x.matmul(y, dtype="float32"), a @ b)
