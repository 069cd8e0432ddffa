"""An index as a Python function has the values that `evaluate` gives."""

import itertools

from treadle.ir.formulas import formula
from treadle.ir.index import Symbol, evaluate


def test_a_formula_agrees_with_evaluating():
    first, second = Symbol("import os", -9, 9), Symbol("x0", 0, 9)
    a, b = first.index, second.index
    indices = (7, a, 3 - 2 * a * b, (a + 1) // 4 * b, a % 3 - a // b, (a * a - b) % (b + 1), -a % b)
    function = formula((indices, (), (b,)), [first, second])
    for x, y in itertools.product(range(-9, 10), range(10)):
        expected = tuple(evaluate(index, {first: x, second: y}) for index in indices)
        assert function(x, y) == (expected, (), (y,))
