"""Runs the fuzzers in turn, under guard pages, and prints each failure as a short program."""

import argparse
import faulthandler
import importlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter

import treadle as td
from fuzz import guards
from fuzz.shrinking import commented, problem_of, report

SHARES = {"mixed": 8, "products": 8, "programs": 2, "opts": 2, "chains": 2, "shardings": 1, "loops": 1, "kernels": 0.3}
"""How the time is divided."""
CASE_SECONDS = 300
"""A case that takes longer counts as a hang."""
CASES_PER_WORKER = 300


class Worker:
    """A child process that draws and checks cases, so that a crash or a hang is one more failure to report."""

    def __init__(self):
        self._process = None

    def _start(self):
        self._folder, self._calls = tempfile.TemporaryDirectory(prefix="treadle-fuzz-"), 0
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, pipe):
        self._pipe.close()
        os.dup2(os.open(f"{self._folder.name}/errors", os.O_WRONLY | os.O_CREAT), 2)
        faulthandler.enable(2, all_threads=False)
        guards.install()
        with td.Context(DEV="CPU", VERIFY=1, CACHE_DIR=f"{self._folder.name}/cache"):
            while True:
                function, argument = pipe.recv()
                try:
                    pipe.send((function(argument), None))
                except Exception:
                    pipe.send((None, traceback.format_exc(-4)))

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._folder.cleanup()
        self._process = None

    def call(self, function, argument):
        """The result and None, or None and what went wrong."""
        if not self._process or self._calls >= 2 * CASES_PER_WORKER:
            self.stop()
            self._start()
        self._calls += 1
        self._pipe.send((function, argument))
        try:
            if self._pipe.poll(CASE_SECONDS):
                return self._pipe.recv()
            problem = f"The worker did not answer in {CASE_SECONDS} seconds."
        except EOFError:
            self._process.join()
            status = self._process.exitcode
            with open(f"{self._folder.name}/errors", errors="replace") as errors:
                ending = signal.Signals(-status).name if status < 0 else f"status {status}"
                problem = f"The worker crashed with {ending}.\n{''.join(errors.readlines()[:12])}"
        self.stop()
        return None, problem

    def problem_of(self, case):
        problem, crash = self.call(problem_of, case)
        return problem or crash

    def failure(self, draw, seed):
        """None, or the report on this seed."""
        case, problem = self.call(draw, seed)
        if problem:
            return commented(problem)
        return (problem := self.problem_of(case)) and report(case, problem, self.problem_of)


def _options():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", nargs="*", choices=SHARES, help="the fuzzers to run; by default, all")
    parser.add_argument("--seed", type=int, help="each fuzzer's first seed; by default, a random one")
    parser.add_argument("--count", type=int, help="check this many seeds of each fuzzer, however long that takes")
    return parser.parse_args()


def main():
    options = _options()
    fuzzers = {name: importlib.import_module(f"fuzz.{name}") for name in options.only or SHARES}
    first = random.randrange(10**9) if options.seed is None else options.seed
    print(f"Fuzzing {', '.join(fuzzers)} from seed {first}.", flush=True)
    counts, failures, seconds, worker = Counter(), Counter(), Counter(), Worker()

    def unfinished():
        if options.count is not None:
            return [name for name in fuzzers if counts[name] < options.count]
        return list(fuzzers) if seconds.total() < 60 * options.minutes else []

    try:
        while names := unfinished():
            name = min(names, key=lambda name: seconds[name] / SHARES[name])
            seed, start = first + counts[name], time.monotonic()
            if found := worker.failure(fuzzers[name].draw, seed):
                print(f"\n# FAILED. To repeat: make fuzz FUZZERS={name} SEED={seed} COUNT=1\n{found}", flush=True)
                failures[name] += 1
            counts[name] += 1
            seconds[name] += time.monotonic() - start
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        worker.stop()
    rows = [(name, counts[name], failures[name], seconds[name]) for name in counts]
    for name, count, failed, spent in [*rows, ("all", counts.total(), failures.total(), seconds.total())]:
        print(f"{name:10} {count:7,} programs {failed:4} failed {60 * count / max(spent, 1e-9):7,.0f} a minute")
    return failures.total() > 0


if __name__ == "__main__":
    sys.exit(main())
