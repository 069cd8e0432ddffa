"""Finding repeated layers. In an order with sources first, equal layers are equal stretches, one after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.support.memory import Array

FEWEST_NODES = 40
"""A graph no larger is drawn whole."""
FEWEST_HIDDEN = 8
MOST_PERIODS = 200
MOST_FOLDS = 100


class Fold(NamedTuple):
    """The nodes from `start` up to `end` are `times` further copies of those just before them."""

    start: int
    end: int
    times: int


def _periods(codes: Array) -> list[int]:
    """The likeliest: a node that a layer has once is a period away from its like in the next layer."""
    order = np.argsort(codes, kind="stable")
    gaps = Counter(np.diff(order)[np.diff(codes[order]) == 0].tolist())
    return sorted(gaps, key=lambda gap: -gap * (gaps[gap] - 1))[:MOST_PERIODS]


def _longest_repeat(codes: Array) -> Fold:
    best = Fold(0, 0, 0)
    for period in sorted(_periods(codes)):
        breaks = np.flatnonzero(np.concatenate([[True], codes[period:] != codes[:-period], [True]]))
        longest = int(np.diff(breaks).argmax())
        start, times = int(breaks[longest]) + period, int(breaks[longest + 1] - breaks[longest] - 1) // period
        if times * period > best.end - best.start:
            best = Fold(start, start + times * period, times)
    return best


def folds(looks: Sequence[Hashable]) -> list[Fold]:
    """Stretches that do not overlap, in order. Hiding each behind one node leaves the graph without cycles."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(look, len(numbers)) for look in looks], np.int64)
    positions, found = np.arange(len(looks) + 1), list[Fold]()
    while len(codes) > FEWEST_NODES and len(found) < MOST_FOLDS:
        start, end, times = _longest_repeat(codes)
        if end - start < FEWEST_HIDDEN:
            break
        found.append(Fold(int(positions[start]), int(positions[end]), times))
        # What stands for a fold is like nothing else, so no later fold can take it in.
        codes = np.concatenate([codes[:start], [-len(found)], codes[end:]])
        positions = np.concatenate([positions[: start + 1], positions[end:]])
    return sorted(found)
