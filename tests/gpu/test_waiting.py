"""Index checks and loops on a device with a queue: what they promise, and how seldom the host waits for them."""

import signal

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor
from treadle.passes.checks import LONG_CHECK
from treadle.runtime import stretches

WAITS = ("cuStreamSynchronize", "cuEventSynchronize")


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(stretches, "UNWATCHED_LAUNCHES", 1)
    monkeypatch.setattr(stretches, "SLICE_GROWTH", 2)


def test_the_first_check_that_fails_is_named_and_no_write_is_made(device):
    links, table = Tensor([2, 0, 1, 77]), Tensor(values := normal(3, 4))

    @td.jit
    def step(rows):
        table[links[rows]] += 1

    for _ in range(3):  # Later runs are graphs, and reuse the fault records.
        for rows, message in [([1, 1 << 30], f"{1 << 30} .* size 4"), ([3, 0], "77 .* size 3"), ([3, -5], "-5 .* 4")]:
            with pytest.raises(IndexError, match=message):
                step(Tensor(rows))
            assert_same(table, values)
        step(Tensor([0, -3]))
        values[[2, 0]] += 1
        assert_same(table, values)


@pytest.mark.parametrize("bad", [1 << 30, -(1 << 30)])
@pytest.mark.parametrize("count", [3, LONG_CHECK])
def test_kernels_after_a_failed_check_stay_within_their_buffers(device, bad, count):
    rows = np.zeros(count, np.int32)
    rows[1] = bad
    with pytest.raises(IndexError, match=f"index {bad} "):
        Tensor(normal(5, 2))[Tensor(rows)].sum(1).realize()
    assert (Tensor([1.0, 2.0]) * 2).tolist() == [2, 4]


def test_no_kernel_follows_a_failed_check_of_an_empty_axis():
    pick = td.jit(lambda x, rows: x[2:][rows].sum(), dynamic=True)
    with Context(DEV="SIM"):  # It raises on a stray access.
        assert pick(Tensor([1, 2, 3, 4]), Tensor([0, 1])).item() == 7
        with pytest.raises(IndexError, match="size 0"):
            pick(Tensor([1, 2]), Tensor([0, 0]))


def test_a_run_waits_once_for_all_its_checks_and_not_for_the_kernels_after_them(cuda_driver):
    links, table = Tensor([2, 0, 1], "CUDA"), Tensor(values := normal(3, 4), "CUDA")
    look_up = td.jit(lambda rows: (table[links[rows]] * 2).contiguous().sum(1))
    rows = Tensor([1, 2], "CUDA")
    for _ in range(2):
        look_up(rows).numpy()
    cuda_driver.calls.clear()
    result = look_up(rows)
    assert [cuda_driver.calls[name] for name in (*WAITS, "cuMemcpyHtoDAsync")] == [0, 1, 0]
    assert cuda_driver.queued() > 0
    assert_close(result, 2 * values[:2].sum(1))


def test_a_short_loop_is_one_launch_and_no_wait(cuda_driver):
    sums = td.jit(lambda xs: td.scan(lambda total, x: (total + x,) * 2, xs[0] * 0, xs)[1])
    for seed in range(3):
        xs = Tensor(values := normal(50, 4, seed=seed), "CUDA")
        cuda_driver.calls.clear()
        result = sums(xs)
        assert cuda_driver.calls["cuGraphLaunch"] + cuda_driver.calls["cuLaunchKernel"] <= 3
        assert not seed or not any(cuda_driver.calls[name] for name in WAITS)
        assert_close(result, values.cumsum(0), atol=1e-4)


def test_a_long_loop_returns_to_python_only_between_slices(cuda_driver):
    count = td.while_loop(lambda count: count < 3000, lambda count: count + 1, Tensor(0, "CUDA"), 1 << 40)
    assert count.item() == 3000
    assert cuda_driver.calls["cuGraphLaunch"] < 100


@pytest.mark.parametrize("most", [0, 1, 6, 7, 40])
def test_a_loop_ends_at_its_condition_or_its_bound_in_any_slice(device, short_slices, most):
    double = td.jit(lambda x: td.while_loop(lambda x: x.sum() < 100, lambda x: x * 2, x, most))
    for start, doublings in [(1, 7), (200, 0), (30, 2)]:
        assert double(Tensor([start, 0])).tolist() == [start << min(doublings, most), 0]


def test_nested_loops_have_their_own_counters(device, short_slices):
    @td.jit(dynamic=True)
    def weighted(x):
        return td.loop(x.shape[0], lambda i: td.loop(3, lambda j: x[i, j] * (i + 10 * j)))

    for rows in (5, 7, 4):
        x = normal(rows, 3, seed=rows)
        assert_close(weighted(Tensor(x)), x * np.add.outer(np.arange(rows), 10 * np.arange(3)))


def test_a_loop_stops_at_its_first_bad_index_and_changes_nothing(device):
    total, table = Tensor([0.0]), Tensor([1.0, 2.0, 3.0])

    @td.jit
    def add(rows):
        td.loop(5, lambda i: total.assign(total + table[rows[i]]))

    for calls in range(2):
        with pytest.raises(IndexError, match="index 7 "):
            add(Tensor([0, 1, 7, 8, 9]))
        assert total.item() == 9 * calls
        add(Tensor([0, 1, 2, 0, 1]))


def test_ctrl_c_keeps_the_iterations_of_a_watched_loop_that_have_ended(device):
    count, reports = Tensor([0]), []

    def report(finished):
        reports.append(finished)
        if finished > 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        td.loop(1 << 20, lambda i: count.assign(count + 1), progress=report)
    assert count.item() == reports[-1] < 1 << 20


def test_ctrl_c_abandons_a_jitted_loop(cuda_driver, short_slices):
    count = Tensor([0], "CUDA")

    def step(i):
        count.assign(count + 1)

    run = td.jit(lambda: td.loop(1 << 40, step))
    cuda_driver.before["cuStreamSynchronize"] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run()
    cuda_driver.before.clear()
    assert count.item() == 0
