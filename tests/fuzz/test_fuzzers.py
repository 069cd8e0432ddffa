"""A sample of what `make fuzz` checks, and proof that it notices faults."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import treadle as td
from fuzz import mixed, planted, products, sizes, thread_scenes, threads, tiles, webgpu
from fuzz.script import Script
from fuzz.shrinking import failure
from treadle import Tensor
from treadle.runtime import versions


@pytest.mark.parametrize("fuzzer", [mixed, products, tiles])
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_matches_pytorch(fuzzer, seed):
    assert fuzzer.draw(seed).check()


@pytest.mark.parametrize("seed", range(8))
def test_a_random_case_is_right_in_wgsl(seed):
    webgpu.draw(seed).inner.check()


@pytest.mark.parametrize(
    ("device", "seed"), [*(("REF", seed) for seed in range(6)), ("SIM", 6), ("CPU", 7), ("CPU", 8)]
)
def test_one_trace_matches_pytorch_at_many_sizes(device, seed):
    assert sizes.draw(seed, device).check() >= 3


def test_a_size_that_is_compiled_again_is_noticed(monkeypatch):
    monkeypatch.setattr(versions, "class_of", lambda size: (size, size))
    inputs, calls = {"x": "data(0, (n, 3), 'float32')"}, ((48, 0, 0), (49, 0, 0))
    with pytest.raises(AssertionError, match="compiled again"):
        sizes.Case(inputs, frozenset(), (), ("x.flip(0) * 11",), calls, {"DEV": "CPU"}).check()


def test_threads_get_what_is_guaranteed_in_every_scene():
    # In a process of its own, since a hang ends the process.
    options = ["--only", "threads", "--seed", "0", "--count", str(len(thread_scenes.SCENES))]
    subprocess.run([sys.executable, "-m", "fuzz", *options], cwd=Path(__file__).parents[1], check=True)


def test_calls_that_are_not_atomic_are_noticed(monkeypatch):
    def in_two_calls(own, other):
        add = td.jit(lambda: own.assign(own + 1).max())

        def call():
            add()
            both_have_added.wait()
            total = own + other
            both_have_added.wait()
            return total

        return call

    both_have_added = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(thread_scenes.CrossedCalls, "_crossed", staticmethod(in_two_calls))
    with pytest.raises(AssertionError, match="no serial order"):
        threads.Case(0, ("CrossedCalls",), "REF", size=16, threads=2, steps=3).check()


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
