"""The rows of new lengths repeat none, and count every turn."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import lengths
from benchmarks.lengths import Lengths, Service
from benchmarks.measure import measure
from benchmarks.varying_rows import VARYING_ROWS
from benchmarks.work import OURS, Row
from benchmarks.worker import EngineError


@pytest.mark.parametrize("row", [row for row in VARYING_ROWS if row.turns], ids=lambda row: row.name)
def test_a_row_serves_no_length_twice_and_stays_within_its_warm_up(row):
    chosen, served = row.cases[0].lengths, []
    runner = Service(served.append, int, chosen, threads=2).runner()
    runner.run()
    for _ in range(row.turns):
        runner.stopwatch()
    assert len(set(served)) == len(served) == chosen.warm_count + chosen.compared_count + row.turns * chosen.per_turn
    assert (min(served), max(served)) == (chosen.warm[0], chosen.warm[-1]) == (chosen.least, chosen.most)


def test_a_range_with_too_few_lengths_is_refused():
    with pytest.raises(ValueError, match="6 different lengths are needed, but only 5 are left"):
        _ = Lengths(1, 10, warm_count=2, turns=2, per_turn=3).timed


@pytest.mark.parametrize(("reading", "expected"), [(Service.mean_seconds, (50 + 5) / 6), (Service.p99_seconds, 50)])
def test_a_pause_in_an_early_turn_still_counts(monkeypatch, reading, expected):
    chosen, durations = Lengths(1, 20, warm_count=2, turns=2, per_turn=3), []
    monkeypatch.setattr(lengths, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    service = Service(durations.append, lambda length: 50 if length == chosen.timed[0][0] else 1, chosen)
    reading(service)
    assert reading(service) == expected


class Readings:
    """Stands in for a worker, which fails when it has no reading left."""

    def __init__(self, *seconds, output=1.0):
        self.seconds, self.output = list(seconds), output

    def ask(self, method, *arguments, patience):
        if method == "prepare":
            return [np.array([self.output])]
        if not self.seconds:
            raise EngineError("its process died")
        return self.seconds.pop(0)


@pytest.mark.parametrize(("seconds", "expected"), [(9, {OURS: 4, "a": 80}), (0.5, {OURS: 2, "a": 60})])
def test_engines_take_equally_many_turns_and_a_failed_or_wrong_one_has_no_time(seconds, expected):
    row = Row("row", "Work", [None], 1.0, ("a", "dies", "wrong"), turns=4)
    workers = {
        OURS: Readings(1, 2, 3, 4),
        "a": Readings(50, 60, 70, 80),
        "dies": Readings(1),
        "wrong": Readings(1, 1, 1, 1, output=2.0),
    }
    result = measure(row, 0, workers, seconds, patience=1)
    assert result.seconds == expected
    assert result.failures.keys() == {"dies", "wrong"}
