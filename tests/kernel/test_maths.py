"""The expansions of maths functions, evaluated in NumPy, against wider arithmetic."""

import functools
import itertools
import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest

from treadle.ir.dtype import dtypes, to_dtype
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Const, Space, Storage, load, walk
from treadle.kernel.lower.maths import expand
from treadle.kernel.lower.unwidened import UNWIDENED

UFUNCS = {
    Op.NEG: np.negative, Op.ABS: np.abs, Op.ROUND: np.rint, Op.TRUNC: np.trunc, Op.ADD: np.add, Op.SUB: np.subtract,
    Op.MUL: np.multiply, Op.DIV: np.divide, Op.LT: np.less, Op.EQ: np.equal, Op.WHERE: np.where,
    Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.SHL: np.left_shift, Op.SHR: np.right_shift,
    Op.LDEXP: np.ldexp, Op.XOR: np.bitwise_xor, Op.MAX: np.maximum,
}  # fmt: skip
ORACLES = {
    Op.EXP: np.exp, Op.LOG: np.log, Op.TANH: np.tanh, Op.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Op.ERF: np.vectorize(math.erf), Op.SIN: np.sin, Op.COS: np.cos, Op.ATAN: np.arctan,
    Op.ERFC: np.vectorize(math.erfc), Op.EXPM1: np.expm1, Op.LOG1P: np.log1p,
}  # fmt: skip
DECIMAL_ORACLES = {
    Op.EXP: Decimal.exp,
    Op.EXPM1: lambda x: x.exp() - 1,
    Op.LOG: Decimal.ln,
    Op.LOG1P: lambda x: (x + 1).ln(),
    Op.SIGMOID: lambda x: 1 / (1 + (-x).exp()),
    Op.TANH: lambda x: 1 - 2 / (1 + (2 * x).exp()),
}
BOTH_WAYS = pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "unfused"])
RIGHT_ANGLES = [252.89820861816406, 505.7964172363281, 21999384576.0, 16367173 * 2.0**72, 16367173 * 2.0**73]
"""Among the float32 values nearest to a multiple of pi / 2."""
UNLUCKY_ROUNDINGS = [-3.4386610984802246, -3.1258304119110107, 2.4372570514678955]
"""Plainer formulas for sigmoid and tanh pass 4 ulp here."""


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(all="ignore"):
        yield


def fused(a, b, c):
    """a * b + c with a product that is not rounded."""
    if a.dtype == np.float32:
        return (a.astype(np.float64) * b + c).astype(np.float32)
    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    product = a * b
    total = product + c
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    sum_error = (product - (total - (total - product))) + (c - (total - product))
    error = product_error + sum_error
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def halves(x):
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def inputs(dtype, count):
    return tuple(load(Storage(f"in{number}", dtype, 1, Space.GLOBAL), 0) for number in range(count))


def steps(op, *arrays, is_fused=True, has_ldexp=False, is_widened=True):
    """Every value that the expansion of `op` computes. The result is the last."""
    operands = inputs(to_dtype(arrays[0].dtype), len(arrays))
    values = dict(zip(operands, arrays))
    for expr in walk([expand(op, operands, has_ldexp) if is_widened else UNWIDENED[op](*operands)]):
        arguments = [values[operand] for operand in expr.operands]
        if isinstance(expr, Const):
            values[expr] = np.array([expr.constant.value], expr.dtype.numpy)
        elif not isinstance(expr, Apply):
            continue
        elif expr.op is Op.CAST:
            values[expr] = arguments[0].astype(expr.dtype.numpy)
        elif expr.op is Op.BITCAST:
            values[expr] = arguments[0].view(expr.dtype.numpy)
        elif expr.op is Op.FMA:
            values[expr] = fused(*arguments) if is_fused else arguments[0] * arguments[1] + arguments[2]
        else:
            values[expr] = UFUNCS[expr.op](*arguments)
        assert values[expr].dtype == expr.dtype.numpy
    return list(values.values())


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 2**24 - 1, 2**24, info.max, math.inf, math.nan]
    return np.array([*sizes, *(-float(size) for size in sizes)], dtype)


def ulps(actual, exact):
    """The error in each of `actual`. NaN, infinities and signs must be exactly right."""
    rounded = exact.astype(actual.dtype)
    is_number, is_finite = ~np.isnan(rounded), np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(rounded[is_number]))
    spacing = np.spacing(np.nextafter(np.abs(rounded), actual.dtype.type(0)))
    return np.where(is_finite, np.abs(actual - exact) / spacing, 0)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {}) for op in ORACLES),
        (Op.EXP, {"has_ldexp": True}),
        *((op, {"is_widened": False}) for op in (Op.SIN, Op.COS)),
    ],
    ids=repr,
)
def test_float32_is_within_4_ulp(op, options, is_fused):
    rng, count = np.random.default_rng(0), 40_000
    any_bits = rng.integers(1 << 32, size=count, dtype=np.uint32).view(np.float32)
    spans = [rng.uniform(-limit, limit, count) for limit in (1.5, 10, 110)]
    x = np.concatenate([any_bits, *spans, specials(np.float32), RIGHT_ANGLES, UNLUCKY_ROUNDINGS], dtype=np.float32)
    errors = ulps(steps(op, x, is_fused=is_fused, **options)[-1], ORACLES[op](x.astype(np.float64)))
    assert errors.max() <= 4, x[errors.argmax()]


@functools.cache
def float64_cases(op):
    rng, count = np.random.default_rng(0), 600
    spans = [rng.uniform(low, high, count) for low, high in [(-1.5, 1.5), (-20, 20), (-709, 709), (-748, -705)]]
    x = np.concatenate([*spans, 10 ** rng.uniform(-18, 0, count)])
    if op is Op.LOG:
        x = np.concatenate([np.abs(spans[0]), np.exp(x[x > -744])])
    if op is Op.LOG1P:
        x = x[x > -1]
    with localcontext(prec=45):
        return x, [Fraction(DECIMAL_ORACLES[op](Decimal(value))) for value in x.tolist()]


@BOTH_WAYS
@pytest.mark.parametrize("op", DECIMAL_ORACLES, ids=repr)
def test_float64_is_within_4_ulp(op, is_fused):
    x, expected = float64_cases(op)
    for value, actual, exact in zip(x, steps(op, x, is_fused=is_fused)[-1].tolist(), expected):
        assert abs(Fraction(actual) - exact) <= 4 * Fraction(math.ulp(exact)), value
    x = np.append(specials(np.float64), [709.78, 709.79, 711])
    assert ulps(steps(op, x, is_fused=is_fused)[-1], ORACLES[op](x)).max() <= 4


@BOTH_WAYS
@pytest.mark.parametrize(("is_widened", "most_ulps"), [(True, 1), (False, 4)])
def test_pow_is_close_and_has_the_special_cases_of_c(is_widened, most_ulps, is_fused):
    rng, count = np.random.default_rng(0), 20_000
    any_size = rng.integers(1 << 31, size=count, dtype=np.uint32).view(np.float32)
    bases = np.concatenate([any_size, rng.uniform(0.99, 1.01, count), rng.uniform(0.6, 1.5, count)], dtype=np.float32)
    pairs = [
        (bases, rng.uniform(-160, 135, 3 * count) / np.log2(bases)),
        (rng.uniform(-4, 4, count), rng.integers(-40, 40, count) / 2),
        np.array(list(itertools.product(specials(np.float32), repeat=2))).T,
    ]
    x, y = np.concatenate(pairs, axis=1).astype(np.float32)
    errors = ulps(steps(Op.POW, x, y, is_fused=is_fused, is_widened=is_widened)[-1], np.power(x, y, dtype=np.float64))
    assert errors.max() <= most_ulps, (x[errors.argmax()], y[errors.argmax()])


@BOTH_WAYS
def test_values_that_users_count_on_are_exact(is_fused):
    cases = [
        (Op.EXP, [0, -200, -math.inf], [1, 0, 0]),
        (Op.LOG, [1], [0]),
        (Op.TANH, [0, 20, -20, math.inf], [0, 1, -1, 1]),
        (Op.SIGMOID, [0, 40, -math.inf], [0.5, 1, 0]),
        (Op.ERF, [4, -10], [1, -1]),
        (Op.COS, [0, math.pi], [1, -1]),
        (Op.SIN, [math.pi / 2, 1e-20], [1, np.float32(1e-20)]),
    ]
    for op, x, expected in cases:
        assert steps(op, np.float32(x), is_fused=is_fused)[-1].tolist() == expected, op
    x, y = np.float32(list(itertools.product(range(-10, 11), range(8)))).T
    assert steps(Op.POW, x, y, is_fused=is_fused)[-1].tolist() == [int(a) ** int(b) for a, b in zip(x, y)]


@BOTH_WAYS
def test_without_float64_whole_powers_and_right_angles_are_exact(is_fused):
    exact = functools.partial(steps, is_fused=is_fused, is_widened=False)
    x, y = np.array([(a, b) for a in range(-4096, 4097) for b in range(25) if abs(a) ** b <= 2**24]).T
    np.testing.assert_array_equal(exact(Op.POW, np.float32(x), np.float32(y))[-1], x**y)
    assert exact(Op.COS, np.float32([0, math.pi]))[-1].tolist() == [1, -1]
    assert exact(Op.SIN, np.float32([math.pi / 2, 2.0**-70]))[-1].tolist() == [1, 2.0**-70]


@BOTH_WAYS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tanh_never_passes_one(dtype, is_fused):
    assert np.abs(steps(Op.TANH, np.linspace(-22, 22, 50_000, dtype=dtype), is_fused=is_fused)[-1]).max() == 1


@pytest.mark.parametrize("op", [Op.EXP, Op.SIGMOID], ids=repr)
@pytest.mark.parametrize(("dtype", "start"), [(np.float32, -105), (np.float64, -747)])
def test_very_negative_arguments_meet_no_denormal_and_no_underflow(op, dtype, start):
    x = np.append(np.geomspace(start, -1e38, 1000), -math.inf).astype(dtype)
    with np.errstate(under="raise"):
        values = steps(op, x, is_fused=False)
    assert not values[-1].any()
    assert not any(((value != 0) & (abs(value) < np.finfo(dtype).tiny)).any() for value in values[1:])


def test_exp_by_ldexp_is_exact_at_zero_and_does_not_underflow_for_masked_scores():
    with np.errstate(under="raise"):
        values = steps(Op.EXP, np.float32([0, -105, -1e9, -3e38, -math.inf]), has_ldexp=True)
    assert values[-1].tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(("op", "instructions"), [(Op.EXP, 16), (Op.TANH, 17)], ids=repr)
def test_the_hot_functions_are_short(op, instructions):
    # A bitcast is free, and a comparison and its choice are one min or max.
    applied = [expr.op for expr in walk([expand(op, inputs(dtypes.float32, 1))]) if isinstance(expr, Apply)]
    assert sum(each not in (Op.BITCAST, Op.LT) for each in applied) <= instructions


def test_other_ops_and_dtypes_have_no_expansion():
    assert expand(Op.SIN, inputs(dtypes.float64, 1)) is None
    assert expand(Op.POW, inputs(dtypes.int32, 2)) is None
    assert expand(Op.SQRT, inputs(dtypes.float32, 1)) is None
