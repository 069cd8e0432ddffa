"""Long programs: the work of planning grows linearly, and nothing recurses."""

import cProfile

import numpy as np
import pytest
from tensor.oracle import assert_same

import treadle as td
from treadle import Tensor

START = np.random.default_rng(0).integers(-100, 100, (4, 4), np.int32)


def arithmetic(x, step):
    return x * 3 if step % 2 else x + 1


def rearranging(x, step):
    return x.T.reshape(2, 8)[::-1].reshape(4, 4) + 1


def reducing(x, step):
    return x - x.max(step % 2)


def writing(x, step):
    x[step % 4] += x[(step + 1) % 4]
    return x


def chain(link, x, length):
    for step in range(length):
        x = link(x, step)
    return x


@pytest.mark.long
def test_a_chain_of_100_000_ops():
    before = td.counters.compiled
    with td.Context(VERIFY=0):
        assert_same(chain(arithmetic, Tensor(START), 100_000), chain(arithmetic, START, 100_000))
    assert td.counters.compiled - before <= 5


@pytest.mark.parametrize(("link", "length"), [(arithmetic, 600), (rearranging, 60), (reducing, 60), (writing, 60)])
def test_function_calls_grow_linearly(link, length):
    def calls(count):
        result = chain(link, Tensor(START), count)
        with cProfile.Profile() as profile:
            td.plan(result)
        return sum(entry.callcount for entry in profile.getstats())

    assert_same(chain(link, Tensor(START), length), chain(link, START.copy(), length))
    assert calls(4 * length) < 5 * calls(length)
