"""Whole programs on a device with memory of its own."""

import re
import threading

import numpy as np
import pytest
import torch
from gpu_scope import CHECKED
from tensor.oracle import assert_close, assert_same, normal
from tiny_models import oracle_logits, random_tokens, save_model

import treadle as td
from treadle import Context, Tensor, Variable, models, nn
from treadle.runtime import compiling, families, kernels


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
    value, count = td.while_loop(lambda both: both[0].sum() < 50, lambda both: (both[0] * 2, both[1] + 1), start, 9)
    assert (value.tolist(), count.item(), count.device) == ([32, 64], 5, "CPU")
    assert start[0].tolist() == [1, 2]


def test_a_saved_program_runs_without_planning(device, tmp_path):
    counts = []
    for seed in range(2):
        compiling.compile_graph.cache_clear()
        families.forget_families()
        kernels._kernel_on.cache_clear()
        td.counters.reset()
        with Context(VERIFY=0, CACHE_DIR=tmp_path):
            x = Tensor(data := normal(3, 5, seed=seed), "CPU").to(device)
            assert_close(td.loop(3, lambda i, x=x: x[i] * 3), data * 3)
        counts.append((td.counters.compiled, td.counters.planned))
    assert min(counts[0]) > 0 and counts[1] == (0, 0)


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


def test_one_compilation_serves_rows_of_any_length_and_alignment(device):
    def program(x, w):
        products = x[1:-1] @ w
        return products, (products * 2).sum(0)

    jitted = td.jit(program, dynamic=True)
    for call, (rows, depth, width) in enumerate([(32, 8, 16), (19, 7, 5), (64, 16, 3), (17, 2, 13), (32, 8, 16)]):
        x, w = normal(rows, depth, seed=call), normal(depth, width, seed=call + 1)
        td.counters.reset()
        products, sums = jitted(Tensor(x), Tensor(w))
        assert call == 0 or td.counters.compiled == 0
        assert_close(products, x[1:-1] @ w)
        assert_close(sums, 2 * (x[1:-1] @ w).sum(0))


def test_a_run_time_size_may_leave_the_grid_empty(device):
    middle = td.jit(lambda x: x[1:-1] * 2, dynamic=True)
    for values in ([1, -2, 3], [4, 5], [5, 6, -7, 8, 9]):
        assert middle(Tensor(values)).tolist() == [2 * each for each in values[1:-1]]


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
    rows = 1 << (35 if device == "WEBGPU" else 37)  # For more, its software driver refuses the kernel's loop first.
    with pytest.raises(MemoryError, match=f"{device} is out of memory: cannot allocate {8 * rows:,} bytes"):
        (x.expand(rows, 2) * 2).realize()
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
    assert re.search(rf"^{device} +mul\[\w*\] +[\d.]+ us", capsys.readouterr().err, re.MULTILINE)


def test_search_times_on_the_device(device, capsys):
    values = normal(16, 64)
    with Context(BEAM=1, BEAM_SECONDS=0.5, DEBUG=1):
        assert_close(Tensor(values).sum(1), values.sum(1))
    assert "treadle: timed" in capsys.readouterr().err


def test_a_language_model_decodes_as_transformers_does(device, tmp_path):
    oracle, tokens = save_model(tmp_path), random_tokens(6)
    session, expected = models.Session(models.load_decoder(tmp_path), 8), oracle_logits(oracle, tokens)
    for length in range(1, 7):
        np.testing.assert_allclose(session.next_logits(tokens[:length]), expected[length - 1], atol=1e-3)


@pytest.mark.skipif(CHECKED != "CUDA" or not torch.cuda.is_available(), reason="needs a card, and PyTorch on it")
def test_dlpack_shares_memory_with_pytorch(device):
    theirs = torch.tensor(values := normal(1024, 1024), device="cuda") * 2
    result = torch.from_dlpack(td.from_dlpack(theirs.T) + 1)
    assert result.is_cuda
    np.testing.assert_array_equal((result * 2).cpu(), (values.T * 2 + 1) * 2)


def test_a_custom_kernel_serves_sizes_that_vary(device):
    @td.custom_kernel
    def doubled(k, x):
        out, spare = k.output(x.shape), (0, -x.shape[0] % 4)
        i = k.axis(-(-x.shape[0] // 4), td.AxisType.GLOBAL) * 4 + k.axis(4, td.AxisType.LOCAL)
        out.pad(spare)[i] = x[::-1].pad(spare)[i] * 2
        return out

    jitted = td.jit(doubled, dynamic=True)
    for size in (7, 16, 2):
        assert_same(jitted(Tensor(data := normal(size), device)), data[::-1] * 2)
