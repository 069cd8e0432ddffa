"""Times how long one thread's small calls wait for another thread's large work, and prints Markdown tables."""

import argparse
import gc
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np

import treadle as td
from benchmarks import gpt, minilm
from benchmarks.onnx_models import load_model
from benchmarks.work import OURS

TARGET_SECONDS = 0.020
PAUSE_SECONDS = 0.001
"""Between small calls, so that their thread leaves the cores and the interpreter to its neighbour."""
REQUEST_THREADS, WARM_LENGTHS, NEW_LENGTH = 4, (16, 32, 64), 45
REQUEST_PERIOD_SECONDS = 0.1
"""Between one thread's requests. The service is then far from saturated, so a long wait has another cause."""

Work = Callable[[], Any]


def _small_calls() -> dict[str, Work]:
    x, total = (td.Tensor(np.ones(16, np.float32)).realize() for _ in range(2))
    add, accumulate = td.jit(lambda x: x + x), td.jit(lambda x: total.assign(total + x).sum())
    return {
        "Jitted": lambda: add(x),
        "Jitted, with a write": lambda: accumulate(x),
        "`(x + 1).numpy()`": lambda: (x + 1).numpy(),
    }


def _idle() -> Work:
    return lambda: time.sleep(0.1)


def _compiling() -> Work:
    """Each step has a batch size of its own, so its plan and most of its kernels are new."""
    step, rows, sizes = gpt.TRAINERS[OURS](gpt.initial_weights()), gpt.batches_of_rows()[0], itertools.count(2)
    return lambda: step(np.resize(rows, (next(sizes), gpt.LENGTH + 1)))


def _compiling_without_collector() -> Work:
    """Python's cycle collector stops every thread. This shows what is left without it."""
    gc.disable()
    return _compiling()


def _warmed(function: Callable[[td.Tensor], td.Tensor], side: int) -> Work:
    jitted, x = td.jit(function), (td.Tensor.randn(side, side) / side**0.5).realize()
    jitted(x)
    return lambda: jitted(x)


def _long_plan() -> Work:
    return _warmed(lambda x: x.sequential([lambda y: (y @ x).tanh()] * 4), side=2048)


def _long_loop() -> Work:
    return _warmed(lambda x: td.scan(lambda y, _: ((y @ x).tanh(), y[0, 0]), x, td.Tensor.zeros(200_000))[0], side=32)


NEIGHBOURS: dict[str, Callable[[], Work]] = {
    "sleeps": _idle,
    "compiles GPT steps": _compiling,
    "the same, after `gc.disable()`": _compiling_without_collector,
    "runs a long threaded plan": _long_plan,
    "runs a long loop": _long_loop,
}


def _repeat(work: Work, seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        work()


def waits_beside(neighbour: str, call: str, seconds: float) -> list[float]:
    """The seconds from when each call was due until it returned, so the wait for the interpreter's lock counts too."""
    small, large, waits = _small_calls()[call], NEIGHBOURS[neighbour](), []
    for _ in range(10):
        small()
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(_repeat, large, seconds)
        while not running.done():
            due = time.perf_counter() + PAUSE_SECONDS
            time.sleep(PAUSE_SECONDS)
            small()
            waits.append(time.perf_counter() - due)
        running.result()
    return waits


def service_latencies(engine: str, has_new_length: bool, seconds: float) -> list[float]:
    """Of requests with warm lengths, from when each was due. One with a new length may come a quarter of the way in."""
    encode, generator = load_model(engine, minilm.path()), np.random.default_rng(0)
    *warm, new = (
        minilm.feed_of(generator.integers(0, minilm.VOCABULARY, (1, length))) for length in (*WARM_LENGTHS, NEW_LENGTH)
    )
    for feed in warm * 2:
        encode(feed)
    started = time.perf_counter()

    def serve(thread: int) -> list[float]:
        latencies = []
        for number in range(max(1, round(seconds / REQUEST_PERIOD_SECONDS))):
            due = started + (number + thread / REQUEST_THREADS) * REQUEST_PERIOD_SECONDS
            time.sleep(max(0, due - time.perf_counter()))
            encode(warm[(number + thread) % len(warm)])
            latencies.append(time.perf_counter() - due)
        return latencies

    def serve_new_length() -> None:
        time.sleep(seconds / 4)
        if has_new_length:
            encode(new)

    with ThreadPoolExecutor(REQUEST_THREADS + 1) as executor:
        newcomer = executor.submit(serve_new_length)
        latencies = [latency for each in executor.map(serve, range(REQUEST_THREADS)) for latency in each]
        newcomer.result()
    return latencies


def _in_a_new_process(function: Callable[..., list[float]], *arguments: Any) -> list[float]:
    """With an empty compile cache. It is named in the environment, since a `Context` would not reach the threads."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TREADLE_CACHE_DIR"] = empty
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(function, *arguments).result()


def _print_heading(*labels: str) -> None:
    cells = [*labels, "Calls", "Median, ms", "99th percentile, ms", "Worst, ms"]
    print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def _print_row(seconds: list[float], *labels: str) -> None:
    figures = [f"{1000 * each:.2f}" for each in np.percentile(seconds, [50, 99, 100], method="higher")]
    print(f"| {' | '.join([*labels, str(len(seconds)), *figures])} |", flush=True)


def _report_calls(seconds: float) -> None:
    _print_heading("Another thread", "Warm call on 16 elements")
    worst = 0.0
    for neighbour, call in itertools.product(NEIGHBOURS, _small_calls()):
        waits = _in_a_new_process(waits_beside, neighbour, call, seconds)
        _print_row(waits, neighbour, call)
        worst = max(worst, *waits)
    print(f"\nThe worst wait is {1000 * worst:.1f} ms. The target is under {1000 * TARGET_SECONDS:.0f} ms.\n")


def _report_service(seconds: float) -> None:
    _print_heading(f"MiniLM, {REQUEST_THREADS} request threads", "Lengths")
    for engine, has_new_length in itertools.product((OURS, "onnxruntime"), (False, True)):
        latencies = _in_a_new_process(service_latencies, engine, has_new_length, seconds)
        _print_row(latencies, engine, "one new" if has_new_length else "all warm")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waits", description=__doc__)
    parser.add_argument("--only", choices=("calls", "service"), help="one of the two tables")
    parser.add_argument("--seconds", type=float, default=5, help="for each line of a table, at least (default 5)")
    arguments = parser.parse_args()
    if arguments.only != "service":
        _report_calls(arguments.seconds)
    if arguments.only != "calls":
        _report_service(arguments.seconds)


if __name__ == "__main__":
    main()
