"""A computation that fails or is interrupted leaves each tensor with its old or its new value."""

import itertools
import linecache
import signal
import sys

import numpy as np
import pytest

import treadle as td
from treadle import Tensor
from treadle.backends.cpu.pool import Runner
from treadle.runtime import kernels

IMPOSSIBLE = 2**50
RUNTIME = ("compute.py", "compiled.py", "pool.py", "replay.py")


def interrupted_at(line, function):
    """Whether `function` got to its `line`th line of Treadle's runtime, where it meets what a signal would raise."""
    lines = itertools.count()

    def on_line(frame, event, _):
        # Python looks for no signal at a `try`, nor between the end of a `with` block and its exit.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and text not in ("try:", "with lock:") and next(lines) == line:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.endswith(RUNTIME) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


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
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", then_press(Runner.run))
        patch.setattr(kernels, "simulate", then_press(kernels.simulate))
        x.realize()
    signal.signal(signal.SIGINT, handler)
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
