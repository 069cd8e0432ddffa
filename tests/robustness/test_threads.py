"""Python threads, forks and other processes."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from robustness.child import run_child
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.backends.llvm.pool import Runner


@pytest.fixture
def hasty_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_call_shared_and_own_jitted_functions(hasty_switching):
    weight, calls, start = normal(96, 96), Tensor([0]), threading.Barrier(8)
    shared_weight = Tensor(weight) * 1

    @td.jit
    def shared(x):
        calls.assign(calls + 1)
        return x @ shared_weight

    def work(seed):
        total = Tensor(np.zeros((96, 96), np.float32))
        own, expected = td.jit(lambda x: total.assign(total + x).clone()), 0
        start.wait()
        for step in range(15):
            values = normal(96, 96, seed=100 * seed + step)
            expected = expected + values
            with td.Context(THREADS=1 + seed % 2):
                assert_close(shared(Tensor(values)), values @ weight, atol=1e-4)
            assert_close(own(Tensor(values)), expected)
            assert 0 < (calls * 1).item() <= 120

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(work, range(8)))
    assert calls.item() == 120


def test_a_tensor_can_be_used_while_another_thread_writes_it(monkeypatch):
    x, seen, run = Tensor([1, 2]), [], Runner.run_in

    def use_and_run(*arguments):
        user = threading.Thread(target=lambda: seen.append(x * 10))
        user.start()
        user.join()
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run_in", use_and_run)
        td.jit(lambda: x.assign(x + 1))()
    assert seen[0].tolist() in ([10, 20], [20, 30])


def test_a_fork_works_while_other_threads_compute_and_compile():
    script = """
        import multiprocessing, signal
        from treadle.ir.index import Affine

        x, count = Tensor(np.ones((200, 200), np.float32)), Tensor([0])
        step = td.jit(lambda: (count.assign(count + 1), (x @ x).sum())[1])
        step()

        def compute():
            while True:
                step()

        def compile():
            for size in range(2, 10**6):
                (x[0, : size % 200] * size).realize()

        def hold_property_locks():
            for member in vars(Affine).values():
                hasattr(member, "lock") and member.lock.acquire()
            time.sleep(0.2)
            for member in vars(Affine).values():
                hasattr(member, "lock") and member.lock.release()

        def work(size):
            signal.alarm(100)
            before = count.item()
            return step().item() == 200**3 and count.item() == before + 1 and x[:size].sum().item() == 200 * size

        def forked(size):
            if not (child := os.fork()):
                os._exit(not work(size))
            return os.waitpid(child, 0)[1]

        threading.Thread(target=hold_property_locks).start()
        time.sleep(0.05)
        print(forked(9))
        for target in (compute, compile):
            threading.Thread(target=target, daemon=True).start()
        print(*map(forked, (2, 3, 4)))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map_async(work, (5, 6)).get(100), flush=True)
        os._exit(0)
    """
    assert run_child(script, TREADLE_THREADS="2") == ["0"] * 4 + ["True"] * 2


def test_a_spawned_worker_takes_and_returns_tensors():
    script = """
        import multiprocessing
        x = (Tensor([1.0, 2.0]) * 2).realize()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(*pool.apply(Tensor.square, (x,)).tolist())
    """
    assert run_child(script) == ["4.0", "16.0"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_affinity_sets_the_threads_and_workers_keep_to_it():
    script = """
        from treadle.support.settings import settings
        print(settings().THREADS)
        with td.Context(THREADS=4):
            print((Tensor.ones(300, 300).contiguous() @ Tensor.ones(300, 300).contiguous()).sum().item() == 300**3)
        print(len({cpu for thread in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(thread))}))
    """
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert run_child(script, TREADLE_THREADS="") == ["1", "True", "1"]
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.skipif(not os.environ.get("GROWTH_LONG"), reason="it compares times, so `make test-growth` runs it")
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_eight_threads_on_one_busy_core_do_not_collapse():
    script = """
        import subprocess
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        x = Tensor.randn(256, 256).realize()
        product, seconds = td.jit(lambda: x @ x), {1: 0, 8: 0}
        rival = subprocess.Popen([sys.executable, "-c", "import time\\\\nwhile time.process_time() < 60: pass"])
        for turn in range(11):
            for threads in seconds:
                with td.Context(THREADS=threads):
                    start = time.perf_counter()
                    for _ in range(100):
                        product()
                    seconds[threads] += (time.perf_counter() - start) * (turn > 0)
        rival.kill()
        print(seconds[8] / seconds[1])
    """
    (slowdown,) = run_child(script)
    print(f"\nEight threads take {float(slowdown):.2f} times as long as one")
    assert float(slowdown) < 3
