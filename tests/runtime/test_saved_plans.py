"""A graph is planned once, whichever process needs it, and is never taken for another."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.backends.llvm import program_cache
from treadle.runtime import compiling, families, kernels

LAYERS = 40


@pytest.fixture
def scheduled(tmp_path, monkeypatch):
    """The graphs that have been scheduled."""
    graphs, plan_for = [], compiling.plan_for
    monkeypatch.setattr(compiling, "plan_for", lambda graph, *others: graphs.append(graph) or plan_for(graph, *others))
    with td.Context(VERIFY=0, CACHE_DIR=tmp_path, DEV="CPU"):
        yield graphs


def network(x, weight, factor):
    for _ in range(LAYERS):
        x = (x @ weight) * factor + 0.5
    return x


def check_in_a_new_process(factor=0.25, rows=3, bound=6, row=1, seed=0):
    compiling.compile_graph.cache_clear()
    families.forget_families()
    kernels._binaries.clear()
    values, weight = normal(6, 5, seed=seed), normal(5, 5, seed=seed + 1) / 2
    x, total = Tensor(values), Tensor(values[:1])

    @td.jit
    def step(count, places):
        result = network(x[:count], Tensor(weight), factor)
        total.assign(total + x[places] + result.sum(0))
        return result, x

    result, same = step(td.Variable("rows", 1, bound).bind(rows), Tensor([row]))
    expected = network(values[:rows].astype(float), weight, factor)
    assert_close(result, expected, atol=1e-5)
    assert_close(total, values[:1] + values[row] + expected.sum(0), atol=1e-5)
    np.testing.assert_array_equal(same.numpy(), values)


def test_a_saved_plan_runs_on_other_values_and_checks_its_indices(scheduled):
    check_in_a_new_process()
    check_in_a_new_process(rows=5, row=-2, seed=7)
    with pytest.raises(IndexError, match=r"9.*6"):
        check_in_a_new_process(row=9)
    assert len(scheduled) == 1


def test_plans_that_differ_in_a_constant_a_bound_or_a_setting_are_kept_apart(scheduled):
    check_in_a_new_process()
    check_in_a_new_process(factor=-0.25)
    check_in_a_new_process(bound=4)
    with td.Context(NOOPT=1):
        check_in_a_new_process()
    assert len(scheduled) == 4


@pytest.mark.parametrize("is_plan", [True, False])
def test_a_damaged_plan_or_kernel_is_made_again(scheduled, tmp_path, is_plan):
    check_in_a_new_process()
    for path in tmp_path.glob("programs/*/*" if is_plan else "objects/*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    check_in_a_new_process()
    check_in_a_new_process()
    assert len(scheduled) == 2


def test_other_processes_compile_and_plan_nothing_on_any_number_of_threads(tmp_path):
    def counts(threads, *arguments):
        own = {"CACHE_DIR": tmp_path, "VERIFY": 0, "THREADS": threads}
        environment = os.environ | {f"TREADLE_{name}": str(value) for name, value in own.items()}
        command = [sys.executable, Path(__file__).with_name("every_program.py"), *arguments]
        return json.loads(subprocess.check_output(command, env=environment))

    assert min(counts(1)) > 0
    assert counts(3, "shifted") == [0, 0]


def fresh(compute):
    compiling.compile_graph.cache_clear()
    families.forget_families()
    return compute().numpy()


def test_loops_and_custom_kernels_that_look_alike_are_kept_apart(scheduled):
    def scaling(factor):
        @td.custom_kernel
        def scaled(k, x):
            out = k.output(x.shape)
            out[:] = x * factor
            return out

        return scaled

    x = Tensor(values := normal(4))
    for factor in (2, 3, 2):
        assert_close(Tensor(fresh(lambda factor=factor: scaling(factor)(x))), values * factor)
        assert_close(Tensor(fresh(lambda factor=factor: td.loop(4, lambda i: x[i] * factor))), values * factor)
    assert len(scheduled) == 4


def test_short_programs_stay_within_their_bound_and_evict_no_kernel(scheduled, tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "LOGS", 1)
    monkeypatch.setattr(program_cache, "LOG_BYTES", 8192)
    values = normal(4)

    def double(rank):
        shaped = values.reshape(4, *[1] * rank)
        np.testing.assert_array_equal(fresh(lambda: Tensor(shaped) * 2.5), shaped * 2.5)

    double(0)
    code = {*tmp_path.glob("objects/*/*")}
    for rank in range(1, 40):
        double(rank)
        (log,) = tmp_path.glob("programs/*/*")
        assert log.stat().st_size <= 8192
    assert code == {*tmp_path.glob("objects/*/*")}
    double(39)
    assert len(scheduled) == 40
    double(0)
    assert len(scheduled) == 41


@pytest.mark.parametrize("harm", [lambda log: log.write_bytes(log.read_bytes()[:-1]), lambda log: log.chmod(0o666)])
def test_a_log_that_is_damaged_or_that_others_may_write_is_not_trusted(scheduled, tmp_path, harm):
    x = Tensor(values := normal(4))
    for number in range(3):
        np.testing.assert_array_equal(fresh(lambda: x * 2), values * 2)
        if number == 0:
            harm(*tmp_path.glob("programs/*/*"))
    assert len(scheduled) == 2
