"""The native runner and its thread pool."""

import functools
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from treadle.backends.llvm.compiler import compile_object, load
from treadle.backends.llvm.pool import NativeCall, Runner, runner_source
from treadle.targets.target import target_for

# Arguments: rows, task count, digit, microseconds to sleep in each task.
# Task t appends the digit to rows[t, 0], and notes its thread and scratch in rows[t, 1] and rows[t, 2].
KERNEL = """
declare i64 @pthread_self()
declare i32 @usleep(i32)
define i64 @kernel(ptr %args, i64 %start, i64 %end, ptr %scratch) {
entry:
  %all = load [4 x i64], ptr %args
  %rows = load ptr, ptr %args
  %tasks = extractvalue [4 x i64] %all, 1
  %digit = extractvalue [4 x i64] %all, 2
  %delay = extractvalue [4 x i64] %all, 3
  %stop = call i64 @llvm.smin.i64(i64 %end, i64 %tasks)
  %thread = call i64 @pthread_self()
  br label %test
test:
  %task = phi i64 [ %start, %entry ], [ %next, %write ]
  %is_more = icmp slt i64 %task, %stop
  br i1 %is_more, label %body, label %done
body:
  %is_slow = icmp ne i64 %delay, 0
  br i1 %is_slow, label %sleep, label %write
sleep:
  %microseconds = trunc i64 %delay to i32
  call i32 @usleep(i32 %microseconds)
  br label %write
write:
  %row = getelementptr [3 x i64], ptr %rows, i64 %task
  %old = load i64, ptr %row
  %shifted = mul i64 %old, 10
  %new = add i64 %shifted, %digit
  store i64 %new, ptr %row
  %thread.at = getelementptr i64, ptr %row, i64 1
  store i64 %thread, ptr %thread.at
  %scratch.at = getelementptr i64, ptr %row, i64 2
  store ptr %scratch, ptr %scratch.at
  %next = add i64 %task, 1
  br label %test
done:
  ret i64 %tasks
}
"""


@functools.cache
def kernel():
    source = KERNEL
    if sys.platform == "win32":  # Its sleep is in milliseconds.
        source = source.replace("i64 @pthread_self", "i64 @GetCurrentThreadId").replace("@usleep", "@Sleep")
        source = source.replace("%microseconds = trunc i64 %delay to i32", "%microseconds = add i32 0, 1")
    return load(compile_object(source, target_for("host", 1)), "kernel")


def call(digit, *, is_threaded=True, delay=0, fault=None):
    """A call on the slots (zero, rows, task count)."""
    return NativeCall(kernel().address, ((1, 0), (2, 0), (0, digit), (0, delay)), is_threaded, fault)


def run(runner, tasks):
    rows = np.zeros((tasks + 1, 3), np.int64)
    assert runner.run([0, rows.ctypes.data, tasks]) is None
    assert not rows[-1].any()
    return rows[:-1]


def run_with_everyone(runner, threads):
    """The caller waits for no one, so on a busy machine it can take several runs to see every worker in one."""
    for _ in range(50):
        rows = run(runner, 16 * threads)
        if len(np.unique(rows[:, 1])) >= threads:
            break
    return rows


def threads_used(threads):
    return set(run_with_everyone(Runner([call(1, delay=2000)], 0, threads), threads)[:, 1].tolist())


def run_script(body):
    """Runs `body` in a new process that has this module's names, and returns what it printed."""
    script = f"import os, runpy\nglobals().update(runpy.run_path({__file__!r}))\n{body}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("tasks", [0, 1, 2, 7, 1000, 65535, 65536, 200_003])
def test_every_task_runs_once_and_calls_keep_their_order(tasks, threads):
    runner = Runner([call(1), call(2, is_threaded=False), call(3), call(4)], 0, threads)
    assert (run(runner, tasks)[:, 0] == 1234).all()


def test_many_short_jobs_with_changing_thread_counts_lose_nothing():
    rng = random.Random(0)
    runners = [Runner([call(digit) for digit in range(1, 10)], 0, threads) for threads in (2, 3, 5)]
    for _ in range(3000):
        assert (run(rng.choice(runners), rng.choice([2, 3, 10, 300, 5000]))[:, 0] == 123456789).all()
        if rng.random() < 0.1:
            time.sleep(rng.uniform(0, 4e-4))  # Catches workers on both sides of falling asleep.


def test_the_pool_grows_to_the_thread_count_and_uses_no_more():
    for threads in (2, 5, 3, 1):
        used = threads_used(threads)
        assert len(used) == threads
        assert threading.get_ident() in used


def test_sleeping_workers_are_woken():
    threads_used(3)
    time.sleep(0.05)
    assert len(threads_used(3)) == 3


@pytest.mark.parametrize(("is_threaded", "tasks"), [(True, 1), (False, 20)])
def test_one_task_or_an_unthreaded_call_stays_on_the_caller(is_threaded, tasks):
    rows = run(Runner([call(1, is_threaded=is_threaded, delay=200)], 0, 4), tasks)
    assert (rows[:, 1] == threading.get_ident()).all()


def test_each_thread_has_its_own_aligned_scratch():
    size = 100_000
    small = Runner([call(1, delay=2000)], 64, 4)
    rows = run_with_everyone(Runner([call(1, delay=2000)], size, 4), 4)
    scratches = np.unique(rows[:, 2])
    assert len(scratches) == len(np.unique(rows[:, 1:], axis=0)) == 4
    assert (scratches % 64 == 0).all() and (np.diff(scratches) >= size).all()
    assert (run(small, 8)[:, 0] == 1).all()


def test_a_fault_stops_the_run_and_names_the_call():
    rows = np.zeros((5, 3), np.int64)
    runner = Runner([call(0, fault=0), call(1), call(2, fault=0), call(3)], 0, 2)
    assert runner.run([0, rows.ctypes.data, 5]) == 2
    assert (rows[:, 0] == 12).all()


def test_no_calls_is_no_work_and_missing_slots_are_refused():
    assert Runner([], 0, 2).run([]) is None
    with pytest.raises(IndexError, match="3 slots, got 2"):
        Runner([call(1)], 0, 1).run([0, 0])


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads thread states from /proc")
def test_workers_start_on_first_need_and_then_sleep():
    printed = run_script(
        """
before = set(os.listdir("/proc/self/task"))
def workers():
    return [Path("/proc/self/task", name) for name in set(os.listdir("/proc/self/task")) - before]
run(Runner([call(1)], 0, 4), 1)
print(len(workers()))
threads_used(4)
time.sleep(0.3)
statuses = [(worker / "status").read_text() for worker in workers()]
time.sleep(0.1)
def switches(status):
    return [line for line in status.splitlines() if "ctxt_switches" in line]
print(sum("sleeping" in status for status in statuses))
print([switches(s) for s in statuses] == [switches((worker / "status").read_text()) for worker in workers()])
"""
    )
    assert printed == ["0", "3", "True"]


def test_the_child_of_a_fork_gets_its_own_workers_and_both_exit_cleanly():
    printed = run_script(
        """
runner = Runner([call(1), call(2)], 0, 3)
for pause in (0, 0.05):
    run(runner, 100)
    time.sleep(pause)
    if not (child := os.fork()):
        print((run(runner, 100)[:, 0] == 12).all(), len(threads_used(3)))
        sys.exit(0)
    print(os.waitpid(child, 0)[1], flush=True)
def busy():
    while True:
        run(runner, 5000)
threading.Thread(target=busy, daemon=True).start()
time.sleep(0.02)
"""
    )
    assert printed == ["True", "3", "0"] * 2


@pytest.mark.parametrize("name", ["avx512", "avx2", "sse2", "neon"])
def test_the_pool_compiles_for_every_target(name):
    target = target_for(name, 1)
    waiting = b"SleepConditionVariableSRW" if "windows" in target.triple else b"pthread_cond_wait"
    assert waiting in compile_object(runner_source(target), target)


def test_on_openmp_the_runtimes_threads_do_the_work_and_none_are_started():
    printed = run_script(
        """
import torch
torch.set_num_threads(3)
torch.ones(1 << 20).sin()
before = len(os.listdir("/proc/self/task"))
runner = Runner([call(1), call(2, is_threaded=False), call(3)], 64, 3, on_openmp=True)
def repeat():
    assert all((run(runner, tasks)[:, 0] == 123).all() for tasks in [0, 1, 2, 7, 70_000] * 40)
repeat()
rows = run_with_everyone(Runner([call(1, delay=2000)], 64, 3, on_openmp=True), 3)
print(len({*rows[:, 1]}), len({*rows[:, 2]}), len(os.listdir("/proc/self/task")) - before)
from concurrent.futures import ThreadPoolExecutor
for each in [*map(ThreadPoolExecutor(3).submit, [repeat] * 3)]:
    each.result()
"""
    )
    assert printed == ["3", "3", "0"]
