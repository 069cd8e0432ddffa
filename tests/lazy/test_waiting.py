"""A thread waits only for what it needs. Each test stops one thread at a chosen point while the main one goes on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.backends.llvm.pool import Runner
from treadle.lazy import evaluation
from treadle.lazy.transaction import Transaction
from treadle.runtime import compiling
from treadle.tracing import replay

SECONDS = 60
"""Only a test that fails waits this long."""


@contextmanager
def stopped_in(owner, name, work):
    """Gives the future of `work`, whose thread stays at the start of its first call of `owner.name` in the block."""
    arrived, released, plain = threading.Event(), threading.Event(), getattr(owner, name)

    def stopping(*arguments):
        if not arrived.is_set():
            arrived.set()
            assert released.wait(SECONDS), "the block waited for this thread"
        return plain(*arguments)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as executor:
        patch.setattr(owner, name, stopping)
        future = executor.submit(work)
        assert arrived.wait(SECONDS)
        try:
            yield future
        finally:
            released.set()
        future.result()


@pytest.mark.parametrize("place", [(compiling, "plan_for"), (Runner, "run_in")], ids=["compiling", "running"])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_others_compute_compile_and_write_meanwhile(place, is_jitted):
    values = normal(7, 11 + is_jitted)
    x, state, count = Tensor(values), Tensor(values), Tensor([0])
    product = td.jit(lambda x: x @ x.T)

    def step():
        state.assign(state * 3 + x).realize()

    compiling.compile_graph.cache_clear()
    with stopped_in(*place, td.jit(step) if is_jitted else step):
        assert_close(product(x), values @ values.T, atol=1e-5)
        assert_close(x.exp().log(), values, atol=1e-5)
        td.jit(lambda: count.assign(count + 1))()
        x += 1
        assert_close(x, values + 1)
    # A jitted call reads its operands once it has compiled.
    assert_close(state, values * 4 + (is_jitted and place[0] is compiling))
    assert count.tolist() == [1]


def test_a_new_signature_does_not_stop_the_calls_of_another():
    double, small = td.jit(lambda x: x * 2 + 0.125), Tensor([1.0])
    double(small)
    with stopped_in(compiling, "plan_for", lambda: double(Tensor(normal(13))).numpy()):
        assert double(small).tolist() == [2.125]


def test_callers_of_one_signature_share_one_trace():
    traces, x = [], Tensor(normal(17))
    function = td.jit(lambda x: traces.append(1) or x * 0.375)
    with ThreadPoolExecutor(3) as executor:
        with stopped_in(compiling, "plan_for", lambda: function(x)):
            others = [executor.submit(function, x) for _ in range(3)]
        for other in others:
            assert_close(other.result(SECONDS), x.numpy() * 0.375)
    assert len(traces) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_reader_of_a_tensor_that_is_being_written_gets_the_outcome(fails):
    x = Tensor([1, 2])
    step = td.jit(lambda places: x.assign(x[places] * 10))

    def write():
        try:
            step(Tensor([1, 5 if fails else 0]))
        except IndexError:
            assert fails

    with ThreadPoolExecutor(1) as executor:
        with stopped_in(Runner, "run_in", write):
            later = x + 1
            reading = executor.submit(later.tolist)
        assert reading.result(SECONDS) == ([2, 3] if fails else [21, 11])
    assert x.tolist() == ([1, 2] if fails else [20, 10])


def test_a_run_does_not_overwrite_what_another_is_reading():
    x = Tensor([1, 2])
    read, write = td.jit(lambda: x * 10), td.jit(lambda: x.assign(x + 1))
    read()
    with stopped_in(Runner, "run_in", read) as reading:
        write()
    assert (reading.result().tolist(), x.tolist()) == ([10, 20], [2, 3])


def failing_write(x):
    with pytest.raises(IndexError):
        td.jit(lambda places: x.assign(x[places]))(Tensor([0, 5]))


def test_a_call_that_began_during_a_failing_write_sees_no_later_one():
    x, write = Tensor([1, 2]), td.jit(lambda x: x.assign(x + 1))
    with ExitStack() as reading:
        with stopped_in(Runner, "run_in", lambda: failing_write(x)):
            result = reading.enter_context(stopped_in(replay, "compute", td.jit(lambda: x * 10)))
        write(x)
    assert (result.result().tolist(), x.tolist()) == ([10, 20], [2, 3])


def test_a_read_that_began_during_a_failing_write_gets_the_old_value(monkeypatch):
    x = Tensor([1, 2])
    with ThreadPoolExecutor(1) as executor:
        with stopped_in(Runner, "run_in", lambda: failing_write(x)) as writing:
            # The reader finds what is pending now, but begins its transaction only once the write has failed.
            monkeypatch.setattr(evaluation, "Transaction", lambda: writing.result() or Transaction())
            reading = executor.submit((x + 1).tolist)
            time.sleep(0.1)
        assert reading.result(SECONDS) == [2, 3]
