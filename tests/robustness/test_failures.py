"""A computation that fails or is interrupted leaves each tensor with its old or its new value."""

import contextlib
import contextvars
import itertools
import linecache
import os
import random
import re
import signal
import sys
import weakref

import numpy as np
import pytest
import torch
from interrupts import is_interrupted

import treadle as td
from treadle import Opt, OptOps, Tensor, nn
from treadle.backends.llvm.pool import Runner
from treadle.runtime import kernels

IMPOSSIBLE = 2**50
RUNTIME = ("evaluation.py", "transaction.py", "ownership.py", "loaded.py", "pool.py", "replay.py")
LOCKING = re.compile(r"with (bookkeeping|.*lock):")


def interrupted_at(line, function):
    """Whether `function` got to its `line`th line of Treadle's runtime, where it meets what a signal would raise."""
    lines = itertools.count()

    def on_line(frame, event, _):
        # Python looks for no signal at a `try`, nor between the end of a `with` block and its exit.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and text != "try:" and not LOCKING.fullmatch(text) and next(lines) == line:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        code = frame.f_code
        return on_line if code.co_filename.endswith(RUNTIME) else None

    return is_interrupted(function, on_call)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_interrupt_at_any_line_makes_a_write_once_or_not_at_all(is_jitted):
    a, b = Tensor([1, 2]), Tensor([10, 20, 30])

    def step():
        a.assign(a + 1)
        b[1:] += 10
        Tensor.realize(a, b)

    run = td.jit(step) if is_jitted else step
    run()
    for line in itertools.count():
        before = a.numpy(), b.numpy()
        was_interrupted = interrupted_at(line, run)
        changes = (a.numpy() - before[0]).tolist(), (b.numpy() - before[1]).tolist()
        assert changes == ([1, 1], [0, 10, 10]) or (was_interrupted and changes == ([0, 0], [0, 0, 0])), line
        if not was_interrupted:
            break
    assert line > 50


@pytest.mark.parametrize("device", ["CPU", "SIM"])
def test_ctrl_c_just_after_a_kernel_does_not_repeat_its_write(device, monkeypatch):
    def then_press(function):
        return lambda *arguments: (function(*arguments), signal.raise_signal(signal.SIGINT))[0]

    x = Tensor([1, 2], device=device)
    x += 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run_in", then_press(Runner.run_in))
        patch.setattr(kernels, "simulate", then_press(kernels.simulate))
        x.realize()
    assert x.tolist() == [2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tensor.empty(IMPOSSIBLE),
        lambda: Tensor.ones(IMPOSSIBLE).numpy(),
        lambda: Tensor(np.broadcast_to(np.float32(1), IMPOSSIBLE)),
        lambda: Tensor.ones(IMPOSSIBLE, device="REF").realize(),
    ],
)
def test_an_impossible_allocation_names_its_size(make):
    with pytest.raises(MemoryError, match=f"{4 * IMPOSSIBLE:,} bytes"):
        make()
    assert (Tensor([1, 2]) + 1).tolist() == [2, 3]


@pytest.mark.parametrize("is_jitted", [False, True])
def test_running_out_of_memory_loses_no_tensor(is_jitted):
    x = Tensor([1.0, 2.0])

    def step():
        x.assign(x + 1)
        return (x[0].expand(IMPOSSIBLE) + 1).realize(x)

    with pytest.raises(MemoryError, match=f"{4 * IMPOSSIBLE:,} bytes"):
        td.jit(step)() if is_jitted else step()
    assert x.tolist() == ([1, 2] if is_jitted else [2, 3])


FAILING = {
    IndexError: lambda like: like.ones_like()[Tensor([0, 7, 1], like.device)],
    MemoryError: lambda like: Tensor.ones(IMPOSSIBLE, device=like.device).contiguous()[:3],
    td.KernelOptError: lambda like: (like + 1).contiguous(opts=[Opt(OptOps.PADTO, "absent", 2)]),
}
WRITES = [Tensor.assign, Tensor.__iadd__, lambda x, value: x[1:].assign(value[1:])]


@pytest.mark.parametrize("error", FAILING)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", [Tensor.tolist, lambda x: (x * 2).tolist(), td.jit(lambda x: x * 2)])
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_write_that_cannot_be_computed_is_taken_back(error, write, read, is_pending):
    x = Tensor([1.0, 2.0, 3.0])
    if is_pending:
        x[Tensor([0])] = 5.0
    write(x, FAILING[error](x))
    with pytest.raises(error):
        read(x)
    assert x.tolist() == [5 if is_pending else 1, 2, 3]


@pytest.mark.parametrize("device", ["CPU", "REF", "SIM", ("CPU", "CPU:1")])
def test_only_the_failing_write_and_those_after_it_are_taken_back(device):
    x, other = Tensor.zeros(20, device=device), Tensor([1, 2], device)
    for number in range(20):
        x[Tensor([99 if number == 12 else number], device)] = 1.0
    other[Tensor([1], device)] = 7
    with pytest.raises(IndexError, match="index 99"):
        Tensor.realize(x, other)
    assert (x.tolist(), other.tolist()) == ([1] * 12 + [0] * 8, [1, 7])


@pytest.mark.parametrize("error", FAILING)
def test_a_failure_that_follows_a_write_does_not_take_it_back(error):
    x = Tensor([1.0, 2.0, 3.0])
    x[Tensor([2])] += 1
    with pytest.raises(error):
        (x + FAILING[error](x)).tolist()
    assert x.tolist() == [1, 2, 4]


@pytest.mark.parametrize("seed", range(int(os.environ.get("UNDO_CASES", "12"))))
def test_random_writes_with_bad_indices_keep_what_numpy_has_before_the_first(seed):
    choose = random.Random(seed)
    arrays = [np.arange(4) + 10 * number for number in range(3)]
    tensors = [Tensor(array) for array in arrays]
    writes = ["a += b", "a[1:] = b[:3]", "a[i] = b[2:]", "a[:2] -= b[i]", "a[...] = a * 3 + b", "a[i] += 1"]
    for _ in range(5):
        failed, copies = set(), []
        for _ in range(choose.randint(1, 6)):
            a, b = choose.sample(range(3), 2)
            write, i = choose.choice(writes), [0, choose.choice([1, 2, 9])]
            exec(write, {"a": tensors[a], "b": tensors[b], "i": Tensor(i)})
            if (b in failed and "b" in write) or (9 in i and "[i]" in write):
                failed.add(a)
            elif a not in failed:
                exec(write, {"a": arrays[a], "b": arrays[b], "i": i})
                copies += [(tensors[a].clone(), arrays[a].tolist())] * (choose.random() < 0.3)
        with pytest.raises(IndexError) if failed else contextlib.nullcontext():
            Tensor.realize(*tensors)
        assert all(copy.tolist() == expected for copy, expected in copies)
        read = choose.sample(range(3), choose.randint(0, 3))
        assert [tensors[each].tolist() for each in read] == [arrays[each].tolist() for each in read]


def test_a_tensor_that_is_assigned_and_never_read_does_not_keep_every_value():
    x, buffers = Tensor([0.0]), []
    for number in range(10):
        x.assign((value := Tensor([float(number)])) * 2)
        buffers.append(weakref.ref(value._value.buffer))
    assert sum(buffer() is not None for buffer in buffers) == 2
    assert len(x._value.undo.versions) <= 3


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("error", [IndexError, MemoryError])
def test_training_goes_on_as_if_a_failed_step_had_not_been_tried(is_jitted, error):
    torch.manual_seed(0)
    theirs, rows = torch.randn(4, 3, requires_grad=True), torch.randn(2, 4)
    ours = Tensor(theirs.detach().numpy())
    their_optimizer, optimizer = torch.optim.Adam([theirs], 0.1), nn.optim.Adam([ours], 0.1)

    def step(labels, copies):
        optimizer.zero_grad()
        x = Tensor(rows.numpy()).expand(copies, 2, 4).contiguous().mean(0)
        (x @ ours).cross_entropy(labels).backward()
        optimizer.step()

    step = td.jit(step) if is_jitted else step
    for _ in range(2):
        with pytest.raises(error):
            step(Tensor([1, 9]), 1) if error is IndexError else step(Tensor([1, 2]), IMPOSSIBLE)
        step(Tensor([1, 2]), 1)
        their_optimizer.zero_grad()
        torch.nn.functional.cross_entropy(rows @ theirs, torch.tensor([1, 2])).backward()
        their_optimizer.step()
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), atol=1e-6)


@pytest.mark.parametrize("error", FAILING)
def test_a_running_total_skips_the_batch_whose_error_was_caught(error):
    total, x, caught = Tensor(0.0), Tensor([1.0, 2.0, 3.0]), []
    for number in range(4):
        loss = (FAILING[error](x) if number == 1 else x).sum()
        total += loss
        try:
            loss.item()
        except error as raised:
            caught.append((number, raised.__notes__))
    assert total.item() == 18
    assert caught == [(1, ["The write that failed, and any after it, were taken back in 1 of your tensors."])]


def test_a_write_with_a_fault_of_its_own_is_left_to_raise():
    x, y, shared = Tensor([1, 2]), Tensor([3, 4]), Tensor([5, 6]) + 1
    x += shared[Tensor([0, 7])]
    y += shared[Tensor([0, 8])]
    for tensor, index in ((x, 7), (y, 8)):
        with pytest.raises(IndexError, match=f"index {index}"):
            tensor.realize()
    assert (x.tolist(), y.tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_does_not_count_a_batch_that_failed(momentum):
    table = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
    ours, theirs = nn.BatchNorm(2, momentum=momentum), torch.nn.BatchNorm1d(2, momentum=momentum)
    for rows in ([0, 1, 2], [0, 1, 9], [2, 3, 4], [1, 3, 4]):
        with Tensor.train(), pytest.raises(IndexError) if 9 in rows else contextlib.nullcontext():
            ours(Tensor(table.numpy())[Tensor(rows)]).realize()
            theirs(table[rows])
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        np.testing.assert_allclose(getattr(ours, name).numpy(), getattr(theirs, name).numpy(), rtol=1e-5)


def test_a_scheduled_step_of_several_optimisers_is_taken_back_whole():
    a, b = Tensor([1.0, 2.0, 3.0]), Tensor([4.0, 5.0, 6.0])
    group = nn.optim.OptimizerGroup(nn.optim.Adam([a]), nn.optim.SGD([b], 0.1))
    (a * a + b * FAILING[IndexError](b)).sum().backward()
    group[0].lr = Tensor([0.25]) * 2
    with pytest.raises(IndexError):
        Tensor.realize(*group.schedule_step())
    assert (a.tolist(), b.tolist(), group[0].steps.item(), group[0].lr.item()) == ([1, 2, 3], [4, 5, 6], 0, 0.5)


def _in_a_context(x):
    with td.no_grad():
        return x


@pytest.mark.parametrize(
    "call",
    [
        lambda x: td.jit(Tensor.neg)(x),
        td.vmap(Tensor.neg),
        lambda x: td.loop(2, lambda _: -x),
        lambda x: td.scan(lambda carry, row: (carry, row), x, x),
        _in_a_context,
    ],
)
def test_an_interrupt_as_a_trace_or_a_context_begins_leaves_it_ended(call):
    def press(frame, event, function):
        is_variable = isinstance(getattr(function, "__self__", None), contextvars.ContextVar)
        if event == "c_return" and is_variable and function.__name__ == "set":
            raise KeyboardInterrupt

    x = Tensor([1.0, 2.0], requires_grad=True)
    sys.setprofile(press)
    try:
        with pytest.raises(KeyboardInterrupt) as held:
            call(x)
    finally:
        sys.setprofile(None)
    assert held and (x * 2).requires_grad and x.tolist() == [1, 2]
