"""The table's ratios and means, from made-up timings."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks.measure import Result, measure
from benchmarks.report import report
from benchmarks.rows import ROWS
from benchmarks.saved import load, save
from benchmarks.work import FIXED, OURS, SHALLOW, Row, Section

PEERS = ("numpy", "torch", "tinygrad")


def timed(name, *cases, target=1.0, **options):
    """A row, and a result for each tuple of seconds: Treadle's, then those of PEERS."""
    row = Row(name, "Work", [None] * len(cases), target, PEERS, **options)
    return row, [Result(None, dict(zip(row.engines, seconds))) for seconds in cases]


def test_each_case_is_against_its_own_fastest_peer():
    row, cases = timed("a", (1, 2, 5, 20), (4, 90, 32, 80), target=4.0)
    cases[0].floor, cases[1].floor = 0.5, 2
    assert "| `a` | Work | 2 s | 8 s, NumPy or PyTorch | 40 s | 4.00 | 4.0 | 50% |" in report([(row, cases)])


def test_the_mean_is_geometric_and_counts_losses():
    text = report([timed("a", (1, 9, 9, 9)), timed("b", (3, 1, 2, 3)), timed("c", (1, 10, 9, 11), target=9.5)])
    assert "| Kernels | 3 | 3.00 | 9.00 | 2 | 1 |" in text
    assert "| 0.33 | 1.0, missed |" in text


def test_a_target_against_one_peer_changes_neither_the_ratio_nor_the_mean():
    text = report([timed("a", (10, 1, 6, 50), target=0.5, target_peers=("torch",))])
    assert "| 1 s, NumPy | 50 s | 0.10 | 0.5 against PyTorch (is 0.60) |" in text
    assert "| Kernels | 1 | 0.10 | 0.10 | 0 | 1 |" in text


@pytest.mark.parametrize(
    ("floor", "cells"), [(3, "75% of the floor | 75%"), (2, "75% of the floor, missed | 50%"), (0, " | ")]
)
def test_a_target_for_the_floor_is_not_met_by_beating_the_peers(floor, cells):
    row, cases = timed("a", (4, 8, 8, 8), target=0.75, targets_floor=True)
    cases[0].floor = floor
    assert f"| 2.00 | {cells} |" in report([(row, cases)])


def test_each_section_has_its_own_mean():
    own = Row("b", "Work", [None], 0.9, (FIXED,), section=Section.OURSELVES), [Result(None, {OURS: 2, FIXED: 1})]
    text = report([timed("a", (1, 3, 3, 3)), own, timed("c", (1, 2, 2, 2), section=Section.MODELS)])
    assert "| Whole models | 1 | 2.00 | 2.00 | 1 | 1 |\n| Kernels | 1 | 3.00 | 3.00 | 1 | 1 |" in text
    assert "| 1 s, Treadle at fixed sizes |  | 0.50 | 0.9, missed |" in text


def test_a_missing_time_is_named_and_a_row_without_ours_has_no_ratio():
    lacks_peers, lacks_ours = timed("a", (1, 2)), timed("b", (1, 8, 8, 8), (1, 8, 8, 8))
    lacks_peers[1][0].failures["torch"] = "its process died"
    del lacks_ours[1][1].seconds[OURS]
    text = report([lacks_peers, lacks_ours])
    assert "| Kernels | 2 | 2.00 | 2.00 | 1 | 1 |" in text
    assert "| `b` | Work |  | 8 s, NumPy | 8 s |  |  |  |" in text
    assert "- torch: its process died (a)\n- tinygrad: not run (a)" in text


class Scripted:
    """Stands in for a worker."""

    def __init__(self, seconds):
        self.seconds = seconds

    def ask(self, method, *arguments, patience):
        return [np.ones(1)] if method == "prepare" else self.seconds


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_peer_that_a_row_times_counts_when_it_is_the_fastest(row):
    assert set(row.target_peers) | {row.quick_peer} <= set(row.peers)
    for fastest in row.peers:
        workers = {engine: Scripted(1 if engine == fastest else 4) for engine in row.engines}
        assert measure(row, 0, workers, seconds=0, patience=1).ratio() == 0.25


def test_only_its_own_section_has_rows_against_treadle():
    for row in ROWS:
        assert (row.section is Section.OURSELVES) == bool({FIXED, SHALLOW} & {*row.peers}), row.name


def test_saved_runs_join_into_one_table_that_the_chart_reads(tmp_path):
    def run(row, ratio):
        return row, [Result(case, {OURS: 1.0, "torch": ratio}, {"jax": "absent"}, 0.5) for case in row.cases]

    path, (first, second) = tmp_path / "results.json", ROWS[:2]
    for results in (run(second, 2.0), run(first, 3.0), run(second, 0.25)):
        save(path, *results)
    assert load(path) == [run(first, 3.0), run(second, 0.25)]
    chart = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_chart.py"))
    assert chart["ROW"].findall(report(load(path))) == [(first.name, "3.00"), (second.name, "0.25")]
