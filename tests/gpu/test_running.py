"""Whole programs on a device with memory of its own."""

import os
import re
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable, nn

UNARY = ["exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "floor", "abs", "reciprocal", "relu"]


def test_elementwise_ops(device):
    values = np.concatenate([3 * normal(33), np.float32([0, np.inf, -np.inf, np.nan])])
    x, same = Tensor(values), torch.tensor(values, dtype=torch.float64)
    results = [getattr(x, name)() for name in UNARY] + [x.half().float(), x.cast("bfloat16").float(), x.maximum(1)]
    expected = [getattr(same, name)() for name in UNARY] + [same.half(), same.bfloat16(), same.clamp(min=1)]
    Tensor.realize(*results)
    for number, (result, wanted) in enumerate(zip(results, expected)):
        assert_close(result, wanted.double(), 1e-6, 1e-7, str(number))


def test_integer_ops(device):
    a, b = np.random.default_rng(0).integers([[-(1 << 31)], [-4]], [[1 << 31], [5]], (2, 41), np.int32)

    def results(x, y):
        return [x * x, x // y, x % y, x ^ y, x >> 3, x < y]

    ours = results(Tensor(a), Tensor(b))
    Tensor.realize(*ours)
    with np.errstate(all="ignore"):
        for result, wanted in zip(ours, results(a, b)):
            assert_same(result, wanted)


def test_reductions_and_views(device):
    values = normal(37, 300)
    x, same = Tensor(values), torch.tensor(values).double()
    assert_close(x.softmax(1), same.softmax(1))
    assert_close(x.pad((1, 2))[3:, ::2].T.sum(1), F.pad(same, (1, 2))[3:, ::2].T.sum(1))
    assert_same(x.argmax(1), same.argmax(1))
    assert_close(x.cumsum(1), same.cumsum(1))


def test_a_training_step_with_dropout(device):
    def train(on):
        Tensor.manual_seed(0)
        weight, x, y = Tensor(normal(16, 8), on), Tensor(normal(24, 16), on), Tensor(normal(24, 8), on)
        optimiser = nn.optim.SGD([weight], lr=0.1, momentum=0.9)

        @td.jit
        @Tensor.train()
        def step():
            optimiser.zero_grad()
            loss = ((x @ weight).dropout(0.25).tanh() - y).square().mean().backward()
            optimiser.step()
            return loss

        return [step() for _ in range(4)] + [weight]

    for ours, expected in zip(train(device), train("REF")):
        assert_close(ours, expected.numpy(), 1e-4)


def test_attention(device):
    arrays = [normal(2, 128, 16, seed=seed) for seed in range(3)]
    with Context(PCONTIG=2):
        result = Tensor.scaled_dot_product_attention(*map(Tensor, arrays), is_causal=True)
        assert len(td.plan(result).calls) == 1
        assert_close(result, F.scaled_dot_product_attention(*map(torch.tensor, arrays), is_causal=True))


def test_the_tiled_gemm_example(device):
    gemm = runpy.run_path(str(Path(__file__).parents[2] / "examples/tiled_gemm.py"))["gemm"]
    a, b = normal(64, 24), normal(24, 96)
    assert_close(gemm(Tensor(a), Tensor(b)), a @ b)


def test_a_scan(device):
    weight, xs = Tensor(normal(8, 8) / 3), normal(6, 8)
    last, states = td.scan(lambda state, x: ((weight @ state + x).tanh(),) * 2, Tensor(np.zeros(8, "f")), Tensor(xs))
    expected = [np.zeros(8)]
    for x in xs:
        expected.append(np.tanh(weight.numpy() @ expected[-1] + x))
    assert_close(states, expected[1:])
    assert_close(last, expected[-1])


def test_a_loop_with_a_condition_and_a_carry_on_each_device(device):
    start = Tensor([1.0, 2.0]), Tensor(0, "CPU")
    value, count = td.while_loop(lambda both: both[0].sum() < 50, lambda both: (both[0] * 2, both[1] + 1), start)
    assert (value.tolist(), count.item(), count.device) == ([32, 64], 5, "CPU")
    assert start[0].tolist() == [1, 2]


def test_a_plan_that_mixes_devices(device):
    values = normal(5, 7)
    td.counters.reset()
    there = (Tensor(values, "CPU") * 2).T.to(device)
    back = (there[1:] + 1).to("CPU") * 3
    Tensor.realize(back, there)
    assert td.counters.transfers == 2
    assert_close(back, (values.T[1:] * 2 + 1) * 3)
    assert_close(there.to("REF") + 1, values.T * 2 + 1)
    assert Tensor(np.zeros((0, 3), "f")).to("CPU").numpy().shape == (0, 3)


def test_moving_a_tensor_does_not_reuse_its_old_memory(device):
    x = Tensor([1.0, 2.0], "CPU")
    assert x.to_(device).realize().to_("CPU").realize().tolist() == [1, 2]


def test_writes_in_place_with_a_variable(device):
    cache, position, expected = Tensor(np.zeros((512, 8), "f")), Variable("position", 0, 511), np.zeros((512, 8))

    @td.jit
    def step(row, at):
        cache[at] = row
        return cache[: at + 1].sum(0)

    for at in (0, 1, 2, 300, 511):
        expected[at] = normal(8, seed=at)
        kept, before = (cache.clone(), cache.numpy()) if at == 2 else (None, None)
        td.counters.reset()
        assert_close(step(Tensor(normal(8, seed=at)), position.bind(at)), expected.sum(0))
        if kept is not None:
            assert_same(kept, before)
        elif at:
            assert td.counters.peak_bytes - td.counters.live_bytes < 4096
    assert_close(cache, expected)


def test_a_bad_index_raises_before_any_write(device):
    table = Tensor(values := normal(6, 4))

    @td.jit
    def step(rows):
        table.assign(table + table[rows].sum(0))

    with pytest.raises(IndexError, match="index 9 is out of range for an axis of size 6"):
        step(Tensor([1, 9, 2]))
    assert_same(table, values)
    step(Tensor([1, -1, 2]))
    assert_close(table, values + values[[1, -1, 2]].sum(0))


def test_running_out_of_memory_leaves_the_process_usable(device):
    x = Tensor([1.0, 2.0])
    with pytest.raises(MemoryError, match=f"{device} is out of memory: cannot allocate 1,099,511,627,776 bytes"):
        (x.expand(1 << 37, 2) * 2).realize()
    assert (x * 2).tolist() == [2, 4]


def test_another_thread_may_compute(device):
    x, found = (Tensor([1.0, 2.0]) * 2).realize(), []
    (thread := threading.Thread(target=lambda: found.extend((x * 2).tolist()))).start()
    thread.join()
    td.Device[device].synchronize()
    assert found == [4, 8]


def test_debug_times_each_kernel(device, capsys):
    with Context(DEBUG=2):
        (Tensor([1.0, 2.0]) * 2).realize()
    assert re.search(rf"^{device} +map\w* +[\d.]+ us", capsys.readouterr().err, re.MULTILINE)


def test_search_times_on_the_device(device, capsys):
    values = normal(16, 64)
    with Context(BEAM=1, BEAM_SECONDS=0.5, DEBUG=1):
        assert_close(Tensor(values).sum(1), values.sum(1))
    assert "treadle: timed" in capsys.readouterr().err


@pytest.mark.parametrize("cores", [(), (0,), (1,), (0, 1)], ids=str)
def test_a_chain_of_products_with_demote_and_tensor_cores(device, cores):
    size = 1024 if os.environ.get("GPU_CHECK") == "CUDA" else 32
    a, b, c = ((normal(size, size, seed=seed) / size**0.5).astype(np.float16) for seed in range(3))
    opts = [td.Opt(td.OptOps.DEMOTE, 0, 16), *(td.Opt(td.OptOps.TC, 0, (-1, 0, 1, which)) for which in cores)]
    with Context(PCONTIG=2):
        result = (Tensor(a) @ Tensor(b) @ Tensor(c)).contiguous(opts=opts)
        if cores and device.startswith("CL"):
            with pytest.raises(td.KernelOptError):
                td.plan(result)
            return
        (call,) = td.plan(result).calls
        assert ("mma" in call.source.partition("void tasks")[2]) == bool(cores)
        expected = a.astype(np.float64) @ b @ c
        assert_close(result, expected, 0, 2e-3 * np.abs(expected).max())
