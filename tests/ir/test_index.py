"""The index algebra against Python's integers, at every value of the symbols."""

import itertools
import operator
import random

import numpy as np
import pytest

from treadle.ir import index as algebra
from treadle.ir.index import Symbol, Variable, bounds, evaluate, flatten, stride, substitute, unflatten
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
    assert algebra.upper_shape((length.bind(4) + 1, 2)) == (11, 2)
    with pytest.raises(IndexError, match="from 1 to 10, got 11"):
        length.bind(11)
    with pytest.raises(ArgumentError, match="lo <= hi"):
        Variable("length", 2, 1)
    with pytest.raises(TraceError, match="'n' has no value"):
        int(SIZE.index)
