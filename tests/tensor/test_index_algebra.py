"""Expressions of run-time integers, simplified, against the same arithmetic on every combination of plain integers."""

import itertools
import operator
import random

import pytest

from treadle.ir.index import Symbol, bounds, evaluate, recombine, stride, substitute
from treadle.ir.shape import flatten, unflatten

SYMBOLS = [Symbol("i", 0, 7), Symbol("j", -3, 2), Symbol("k", 1, 4)]
POINTS = list(itertools.product(*(range(symbol.low, symbol.high + 1) for symbol in SYMBOLS)))
CONSTANTS = [1, 2, 2, 3, 4, 4, 6, 8, 12, 16, -1, -2, -5]


def expression(rng, depth):
    """A function of three integers, which may be plain or symbolic."""
    if not depth:
        return operator.itemgetter(rng.randrange(3))
    left, right = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    a, b = rng.choices(CONSTANTS, k=2)
    return rng.choice(
        [
            lambda v: left(v) * a + right(v), lambda v: left(v) * a - right(v) * b, lambda v: left(v) + a,
            lambda v: left(v) // a, lambda v: left(v) % a, lambda v: (left(v) + b) // a, lambda v: (left(v) * b) % a,
            lambda v: left(v) // a * a * b + left(v) % a * b, lambda v: left(v) * v[1], lambda v: left(v) // v[2],
            lambda v: left(v) % (v[2] + 1),
        ]
    )  # fmt: skip


def values_of(index):
    return [evaluate(index, dict(zip(SYMBOLS, point))) for point in POINTS]


@pytest.mark.parametrize("seed", range(10))
def test_simplifying_keeps_values_bounds_and_strides(seed):
    rng, (i, j, k) = random.Random(seed), (symbol.index for symbol in SYMBOLS)
    for _ in range(30):
        function = expression(rng, rng.randint(1, 4))
        index, expected = function((i, j, k)), [function(point) for point in POINTS]
        assert values_of(index) == values_of(recombine(index)) == expected, index
        assert bounds(index)[0] <= min(expected) and max(expected) <= bounds(index)[1], index
        if (step := stride(index, SYMBOLS[0])) is not None:
            assert {function((a + 1, b, c)) - function((a, b, c)) for a, b, c in POINTS if a < 7} == {step}, index
        replaced = substitute(index, {SYMBOLS[0]: 2 * (k - 1) + i % 2})
        assert values_of(replaced) == [function((2 * (c - 1) + a % 2, b, c)) for a, b, c in POINTS], index


@pytest.mark.parametrize("shape", [(32,), (4, 8), (2, 2, 8), (16, 1, 2), (2, 4, 4)], ids=str)
def test_a_reshape_and_its_inverse_cancel(shape):
    flat = SYMBOLS[0].index * 4 + SYMBOLS[2].index - 1
    assert flatten(unflatten(flat, shape), shape) == flat
