"""Runs the fuzzers in turn, and prints each failure as a short program."""

import argparse
import importlib
import random
import sys
import time
from collections import Counter

from fuzz.worker import Worker

SHARES = {
    "mixed": 8, "products": 8, "sizes": 8, "threads": 3, "programs": 2, "opts": 2, "chains": 2, "shardings": 1,
    "loops": 1, "families": 2, "units": 3, "tiles": 2, "webgpu": 2, "kernels": 0.3,
}  # fmt: skip
"""How the time is divided."""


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
    counts, failures, seconds = Counter(), Counter(), Counter()
    # Guards take the place of the native runner and the memory pool, which are what threads must share safely.
    # They also copy each buffer at its greatest length, which one that has a general graph's size does not reach.
    guarded, unguarded = Worker(), Worker(has_guards=False)

    def unfinished():
        if options.count is not None:
            return [name for name in fuzzers if counts[name] < options.count]
        return list(fuzzers) if seconds.total() < 60 * options.minutes else []

    try:
        while names := unfinished():
            name = min(names, key=lambda name: seconds[name] / SHARES[name])
            seed, start = first + counts[name], time.monotonic()
            worker = unguarded if name in ("threads", "families") else guarded
            if found := worker.failure(fuzzers[name].draw, seed):
                print(f"\n# FAILED. To repeat: make fuzz FUZZERS={name} SEED={seed} COUNT=1\n{found}", flush=True)
                failures[name] += 1
            counts[name] += 1
            seconds[name] += time.monotonic() - start
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        guarded.stop()
        unguarded.stop()
    rows = [(name, counts[name], failures[name], seconds[name]) for name in counts]
    for name, count, failed, spent in [*rows, ("all", counts.total(), failures.total(), seconds.total())]:
        print(f"{name:10} {count:7,} programs {failed:4} failed {60 * count / max(spent, 1e-9):7,.0f} a minute")
    return failures.total() > 0


if __name__ == "__main__":
    sys.exit(main())
