"""Temporaries share bytes exactly when they are never live together."""

import itertools
import random

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.planner.memory.arena import Lifetime, lay_out
from treadle.support.memory import ALIGNMENT


@pytest.mark.parametrize("seed", range(20))
def test_live_temporaries_never_overlap(seed):
    choose = random.Random(seed).randrange
    starts = [choose(60) for _ in range(80)]
    lifetimes = {key: Lifetime(choose(1, 5000), first, first + choose(12)) for key, first in enumerate(starts)}
    offsets, total = lay_out(lifetimes)
    spans = [(offsets[key], offsets[key] + each.nbytes, each) for key, each in lifetimes.items()]
    assert all(start % ALIGNMENT == 0 and stop <= total for start, stop, _ in spans)
    for (_, stop, lower), (start, _, upper) in itertools.combinations(sorted(spans), 2):
        assert stop <= start or lower.last < upper.first or upper.last < lower.first
    peak = max(sum(each.nbytes for each in lifetimes.values() if each.first <= time <= each.last) for time in starts)
    assert total <= 2 * peak


def test_neighbouring_gaps_merge():
    offsets, total = lay_out({"a": Lifetime(64, 0, 1), "b": Lifetime(64, 0, 2), "c": Lifetime(128, 3, 3)})
    assert (offsets["c"], total) == (0, 128)


def test_a_chain_needs_two_temporaries_however_long():
    expected = normal(64, 64)
    x = Tensor(expected)
    for _ in range(20):
        x, expected = (x.flip(0) * 0.5 + 1).contiguous(), np.flip(expected, 0) * 0.5 + 1
    plan = td.plan(x)
    assert (len(plan.calls), plan.scratch_bytes) == (20, 2 * expected.nbytes)
    assert_close(x, expected)


def test_a_skip_connection_stays_live():
    values = normal(64, 64)
    x = skip = (Tensor(values) + 1).contiguous()
    for _ in range(6):
        x = (x.flip(0) * 2).contiguous()
    assert td.plan(x + skip).scratch_bytes == 3 * values.nbytes
    assert_close(x + skip, (values + 1) * 65)
