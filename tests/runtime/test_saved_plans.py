"""A long plan is scheduled once, whichever process needs it, and is never taken for another."""

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.runtime import compiling, kernels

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
    for path in tmp_path.glob("objects/*/*"):
        if (b'"Launch"' in (entry := path.read_bytes())) == is_plan:
            path.write_bytes(entry[:-1])
    check_in_a_new_process()
    check_in_a_new_process()
    assert len(scheduled) == 2
