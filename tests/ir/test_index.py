"""The index algebra against Python's integers, at every value of the symbols."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

from treadle.ir import index as algebra
from treadle.ir.division import exact_quotient
from treadle.ir.index import Symbol, Variable, bounds, evaluate, stride, substitute
from treadle.ir.shape import actual_shape, flatten, unflatten, upper_shape
from treadle.support.errors import ArgumentError, TraceError

SEEDS = range(8)
SIZE = Symbol("n", 1, 3)
SYMBOLS = (Symbol("i", 0, 7), Symbol("j", -2, 1), SIZE)
POINTS = [dict(zip(SYMBOLS, point)) for point in itertools.product(*(range(s.low, s.high + 1) for s in SYMBOLS))]
OPERATORS = [operator.add] * 3 + [operator.sub, operator.mul] + [operator.floordiv, operator.mod] * 2


def random_formula(rng, depth):
    """A function of the symbols' values. It takes integers and indices alike."""
    if depth == 0:
        symbol, factor, constant = rng.choice(SYMBOLS), rng.choice([1, 1, 1, 2, 3, 4, 8, -1, -4]), rng.randint(-3, 9)
        return lambda values: factor * values[symbol] + constant
    combine, left = rng.choice(OPERATORS), random_formula(rng, depth - 1)
    if combine in (operator.floordiv, operator.mod):
        divisor = rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, -2, -3, None])
        return lambda values: combine(left(values), divisor or values[SIZE])
    right = random_formula(rng, rng.randrange(depth))
    return lambda values: combine(left(values), right(values))


def symbolic(formula):
    return formula({symbol: symbol.index for symbol in SYMBOLS})


@pytest.mark.parametrize("seed", SEEDS)
def test_arithmetic_and_bounds_agree_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(80):
        formula = random_formula(rng, rng.randint(1, 4))
        index, expected = symbolic(formula), [formula(point) for point in POINTS]
        assert [evaluate(index, point) for point in POINTS] == expected, index
        assert algebra.low(index) <= min(expected) and max(expected) <= algebra.high(index), index
        assert index == symbolic(formula) and hash(index) == hash(symbolic(formula))


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_is_composition(seed):
    rng = random.Random(seed)
    for _ in range(40):
        formula, inner = random_formula(rng, 3), random_formula(rng, 2)
        symbol = rng.choice(SYMBOLS[:2])
        extent = symbol.high - symbol.low + 1
        index = substitute(symbolic(formula), {symbol: symbolic(inner) % extent + symbol.low})
        for point in POINTS:
            assert evaluate(index, point) == formula({**point, symbol: inner(point) % extent + symbol.low}), index
        point = rng.choice(POINTS)
        assert substitute(symbolic(formula), point) == formula(point)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stride_is_the_step_at_every_point(seed):
    rng, known = random.Random(seed), 0
    for _ in range(60):
        formula, symbol = random_formula(rng, 2), rng.choice(SYMBOLS)
        if (step := stride(symbolic(formula), symbol)) is not None:
            known += 1
            inside = [point for point in POINTS if point[symbol] < symbol.high]
            assert {formula({**point, symbol: point[symbol] + 1}) - formula(point) for point in inside} == {step}
    assert known >= 15


@pytest.mark.parametrize("seed", SEEDS)
def test_reshaping_matches_numpy_and_leaves_no_division_behind(seed):
    rng = random.Random(seed)
    for _ in range(15):
        sizes = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        source, target = tuple(sizes), tuple(rng.sample(sizes, len(sizes)))
        axes = [Symbol(f"a{number}", 0, size - 1) for number, size in enumerate(source)]
        flat = flatten([axis.index if axis.high else 0 for axis in axes], source)
        position = unflatten(flat, target)
        for number, point in enumerate(np.ndindex(source)):
            values = dict(zip(axes, point))
            assert evaluate(flat, values) == number
            assert tuple(evaluate(each, values) for each in position) == np.unravel_index(number, target)
        assert flatten(position, target) == flat, (source, target)


ROW, COLUMN, HEIGHT, WIDTH = Symbol("r", 0, 4), Symbol("c", -1, 3), Symbol("h", 1, 3), Symbol("w", 2, 5)
GRID = (ROW, COLUMN, HEIGHT, WIDTH)
GRID_POINTS = [dict(zip(GRID, point)) for point in itertools.product(*(range(s.low, s.high + 1) for s in GRID))]
H, W = HEIGHT.index, WIDTH.index
LENGTHS = [H, W, W - 1, W + 2, 2 * W, 3 * H - 1, H * W, H + W, (H + 1) * (W - 1), W * W, W // 2, H * (W // 2), 7 - W]
"""Run-time sizes, which are all positive."""


def random_address(rng, length):
    """A few counters and constants, times strides of which some are multiples of `length`."""
    counters = [ROW.index, ROW.index, COLUMN.index, ROW.index // 2, COLUMN.index % H, 1, -1]
    steps = [1, 1, 2, -1, length, length, 2 * length, -length, length * rng.choice(LENGTHS), rng.choice(LENGTHS)]
    return sum(rng.choice(counters) * rng.choice(steps) for _ in range(rng.randint(1, 4)))


def values_of(index):
    return np.array([evaluate(index, point) for point in GRID_POINTS])


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_division_by_a_run_time_size_agrees_with_brute_force_and_recombines(seed):
    rng = random.Random(seed)
    for length in LENGTHS:
        address, scale = random_address(rng, length), rng.choice([1, -2, H, ROW.index])
        quotient, remainder = address // length, address % length
        for index, expected in zip((quotient, remainder), divmod(values_of(address), values_of(length))):
            assert (values_of(index) == expected).all(), (address, length)
            assert algebra.low(index) <= expected.min() and expected.max() <= algebra.high(index), index
        # One sum is the address again, and the other only looks like it.
        for whole in (quotient * length + remainder, quotient * (length + 1) + remainder):
            assert (values_of(algebra.recombine(whole * scale)) == values_of(whole * scale)).all(), whole


@pytest.mark.parametrize("length", LENGTHS, ids=str)
def test_multiples_of_a_run_time_size_leave_no_division_behind(length):
    row = ROW.index
    assert (row * length // length, row * length % length) == (row, 0)
    assert exact_quotient((row + H) * length, length) == row + H and exact_quotient(row * length + 1, length) is None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_position_in_a_run_time_shape_flattens_to_where_it_came_from(seed):
    rng, flat = random.Random(seed), Symbol("flat", 0, 99_999)
    for _ in range(10):
        shape, point = [rng.choice([*LENGTHS, 2, 3]) for _ in range(rng.randint(2, 3))], rng.choice(GRID_POINTS)
        position, sizes = unflatten(flat.index, shape), actual_shape(shape, point)
        for place in (rng.randrange(np.prod(sizes)) for _ in range(5)):
            assert actual_shape(position, {**point, flat: place}) == np.unravel_index(place, sizes)
            assert evaluate(flatten(position, shape), {**point, flat: place}) == place
    assert flatten(unflatten(flat.index, (H, W, 3)), (H, W, 3)) == flat.index


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_time_stride_is_the_step_at_every_point(seed):
    rng, varying = random.Random(seed), 0
    for length in LENGTHS * 2:
        address, symbol = random_address(rng, length), rng.choice([ROW, ROW, COLUMN, WIDTH])
        if (step := algebra.run_time_stride(address, symbol)) is None:
            assert stride(address, symbol) is None
            continue
        varying += not isinstance(step, int)
        assert symbol not in algebra.symbols(step)
        for point in rng.sample([point for point in GRID_POINTS if point[symbol] < symbol.high], 40):
            following = {**point, symbol: point[symbol] + 1}
            assert evaluate(address, following) - evaluate(address, point) == evaluate(step, point), address
    assert varying


def test_equal_sums_are_equal_and_constants_are_plain_integers():
    i, j, n = (symbol.index for symbol in SYMBOLS)
    assert (i + j) * n + 1 == 1 + n * j + i * n
    assert type(i + 3 - i) is int
    assert np.int64(2) * i == i + i
    assert bounds(3 * i - 2 * j + 1) == (-1, 26)
    assert str(2 * i - 3) == "2*i - 3"


def test_divisions_fold_where_bounds_allow():
    i, _, n = (symbol.index for symbol in SYMBOLS)
    assert ((8 * n + i) // 8, (8 * n + i) % 8) == (n, i)
    assert (8 * n + i) // 16 == n // 2
    assert i // 2 // 2 == i // 4
    assert i % 4 % 2 == i % 2


def test_variables_keep_their_values_and_refuse_bad_ones():
    length = Variable("length", 1, 10)
    assert int(length.bind(4) * 3 + length.bind(5)) == 17
    assert length.bind(4) != length.bind(4)
    assert upper_shape((length.bind(4) + 1, 2)) == (11, 2)
    with pytest.raises(IndexError, match="from 1 to 10, got 11"):
        length.bind(11)
    with pytest.raises(ArgumentError, match="lo <= hi"):
        Variable("length", 2, 1)
    with pytest.raises(TraceError, match="'n' has no value"):
        int(SIZE.index)


def test_equal_sums_are_one_object_of_plain_integers():
    i, j = (Symbol(name, 0, 99).index for name in ("first", "second"))
    made_first = algebra.combination([(i, np.int64(3)), (j, 1)], np.int64(5))
    assert made_first is j + 5 + 3 * i
    assert {type(made_first.constant), *(type(factor) for _, factor in made_first.terms)} == {int}


def test_a_bound_variable_survives_pickling():
    assert int(pickle.loads(pickle.dumps(2 * Variable("i", 0, 9).bind(4) + 1))) == 9
