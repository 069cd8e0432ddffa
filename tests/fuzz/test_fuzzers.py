"""A sample of what `make fuzz` checks, and proof that it notices faults."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fuzz import mixed, planted, products
from fuzz.script import Script
from fuzz.shrinking import failure
from treadle import Tensor


@pytest.mark.parametrize("fuzzer", [mixed, products])
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_matches_pytorch(fuzzer, seed):
    assert fuzzer.draw(seed).check()


def test_a_wrong_value_is_shrunk_to_a_program_that_runs(monkeypatch):
    monkeypatch.setattr(Tensor, "abs", Tensor.relu)
    lines = ("a = x + 1  # float32(N,)", "b = a.abs()  # float32(N,)", "c = b * 2", "d = c.sum(0)")
    script = Script({"N": 40}, {"x": "data(0, (N,), 'float32')"}, frozenset(), lines, ("a", "d"), {"THREADS": 2}, True)
    report = failure(script)
    assert "def program(a):\n    b = a.abs()  # float32(N,)\n    return [b]" in report
    assert "Mismatched elements" in report and "N = 40" not in report and "td.jit" not in report
    exec(report, scope := {})
    assert scope["results"][0].shape == (scope["N"],)


def test_guards_catch_an_access_one_element_out_of_each_kind_of_buffer():
    command, tests = [sys.executable, "-m", "fuzz.planted"], Path(__file__).parents[1]
    reports = json.loads(subprocess.run(command, cwd=tests, stdout=subprocess.PIPE, check=True).stdout)
    for case, report in zip(planted.CASES, reports, strict=True):
        if case.skip == 0:
            assert report is None
        else:
            assert report.startswith(repr(case._replace(is_in_loop=False))) and "The worker crashed" in report
