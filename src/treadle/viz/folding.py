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
"""A repeat of fewer nodes is not worth a fold."""
MOST_PERIODS, MOST_FOLDS = 200, 100
"""These bound the search: each period that is tried for each fold takes a pass over the graph."""


class Fold(NamedTuple):
    """The nodes from `start` up to `end` are `times` further copies of those just before them."""

    start: int
    end: int
    times: int


def _periods(codes: Array) -> list[int]:
    """The likeliest lengths of a layer. A node that occurs once in each layer is that far from its next occurrence."""
    order = np.argsort(codes, kind="stable")
    gaps = Counter(np.diff(order)[np.diff(codes[order]) == 0].tolist())
    return sorted(gaps, key=lambda gap: -gap * (gaps[gap] - 1))[:MOST_PERIODS]


def _longest_repeat(codes: Array) -> Fold:
    best = Fold(0, 0, 0)
    for period in sorted(_periods(codes)):
        # Between two breaks, every code equals the one a period before it.
        breaks = np.flatnonzero(np.concatenate([[True], codes[period:] != codes[:-period], [True]]))
        matches = np.diff(breaks) - 1
        longest = matches.argmax()
        start, times = int(breaks[longest]) + period, int(matches[longest]) // period
        if times * period > best.end - best.start:
            best = Fold(start, start + times * period, times)
    return best


def folds(signatures: Sequence[Hashable]) -> list[Fold]:
    """The repeats among nodes that have these `signatures`, in order. Nodes with equal ones count as copies.

    No two folds overlap, and hiding each behind one node leaves the graph without cycles.
    """
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(each, len(numbers)) for each in signatures], np.int64)
    positions, found = np.arange(len(signatures) + 1), list[Fold]()
    while len(codes) > FEWEST_NODES and len(found) < MOST_FOLDS:
        start, end, times = _longest_repeat(codes)
        if end - start < FEWEST_HIDDEN:
            break
        found.append(Fold(int(positions[start]), int(positions[end]), times))
        # What stands for a fold is like nothing else, so no later fold can take it in.
        codes = np.concatenate([codes[:start], [-len(found)], codes[end:]])
        positions = np.concatenate([positions[: start + 1], positions[end:]])
    return sorted(found)
