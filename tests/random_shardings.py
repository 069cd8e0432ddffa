"""Checks seeded random tensor programs, whose inputs are sharded at random, against NumPy.

    python tests/random_shardings.py 0 500 [--device CPU] [--large] [--steps N]

checks seeds 0 to 499, and prints each failure, cut to its shortest failing prefix, as code to paste. The seed also
chooses the number of devices, the allreduce algorithm, and whether the program is jitted.
"""

import argparse
import itertools
import random
import sys
import traceback

from random_programs import check
from tensor.program_generator import Program

import treadle as td

ALGORITHMS = ["naive", "ring", "all2all"]


def group(kind, count):
    return tuple(f"{kind}:{number}" if number else kind for number in range(count))


def random_placement(draw, shape, count):
    """Arguments for `shard`: replicated, even, or cut anywhere, which often leaves a device with nothing."""
    if not shape or draw.random() < 0.2:
        return None, None
    axis = draw.randrange(len(shape))
    if draw.random() < 0.6:
        return axis, None
    cuts = [0, *sorted(draw.randint(0, shape[axis]) for _ in range(count - 1)), shape[axis]]
    return axis, [stop - start for start, stop in itertools.pairwise(cuts)]


def sharded_program(seed, devices, steps=12, large=False):
    program, draw = Program(seed, steps, large), random.Random(seed)
    shapes = {value.name: value.shape for value in program.values}
    head, _, _ = program.source.partition("def inputs():")
    inputs = [
        f"{text}.shard({devices}, *{random_placement(draw, shapes[name], len(devices))})" if name in shapes else text
        for name, text in program.inputs.items()
    ]
    program.source = "\n".join(
        [f"{head}def inputs():\n    return [", *(f"        {each}," for each in inputs), "    ]\n"]
    )
    return program


def failure(seed, kind="REF", steps=12, large=False, devices=None):
    """None if the program of this seed is right. Otherwise its shortest failing prefix, and what went wrong."""
    devices, algorithm, jit = devices or group(kind, 2 + seed // 3 % 3), ALGORITHMS[seed % 3], seed % 2 == 1

    def attempt(length):
        program = sharded_program(seed, devices, length, large)
        try:
            with td.Context(ALLREDUCE=algorithm):
                check(program, jit)
        except Exception:
            problem = "".join(f"# {line}\n" for line in traceback.format_exc(-4).splitlines())
            return f"# Seed {seed}, {length} steps, ALLREDUCE={algorithm}, jit={jit}\n{program.source}\n{problem}"
        return None

    whole = attempt(steps)
    return whole and next(filter(None, map(attempt, range(1, steps))), whole)


def main():
    parser = argparse.ArgumentParser(description="Checks random programs on sharded tensors against NumPy.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device", default="REF", help="REF, the default, checks partitioning without compiling")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--large", action="store_true", help="100,000 elements or more")
    options = parser.parse_args()
    failed = []
    with td.Context(VERIFY=1):
        for seed in range(options.start, options.stop):
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # Names the seed if the process crashes.
            if report := failure(seed, options.device, options.steps, options.large):
                failed.append(seed)
                print(report, flush=True)
    print(f"{len(failed)} of {options.stop - options.start} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
