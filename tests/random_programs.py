"""Checks seeded random tensor programs against NumPy.

    python tests/random_programs.py 0 500 [--large] [--jit] [--steps N]

checks seeds 0 to 499, and prints each failure, cut to its shortest failing prefix, as code to paste.
"""

import argparse
import sys
import traceback

import numpy as np
from tensor.program_generator import Program, is_float

import treadle as td


def check(program, jit=False):
    """Runs `program`. With `jit`, both the call that traces and a replay must match NumPy and plain execution."""
    scope = {}
    exec(program.source, scope)
    runs, plain_inputs = [scope["program"], *[td.jit(scope["program"])] * (2 * jit)], None
    for run in runs:
        inputs = scope["inputs"]()
        results = run(*inputs)
        td.Tensor.realize(*results)
        for result, (name, expected, error) in zip(results, program.expected, strict=True):
            actual = result.numpy()
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{name} is {result!r}"
            if is_float(actual.dtype):
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0, error, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=name)
        if jit:
            after = [each.numpy().astype(float) for each in inputs if isinstance(each, td.Tensor)]
            plain_inputs = plain_inputs or after
            slack = 2 * max(error for _, _, error in program.expected)
            for actual, expected in zip(after, plain_inputs):
                np.testing.assert_allclose(actual, expected, 0, slack, err_msg="an argument after the call")


def failure(seed, steps=12, large=False, jit=False):
    """None if the program of this seed is right. Otherwise its shortest failing prefix, and what went wrong."""

    def attempt(length):
        program = Program(seed, length, large)
        try:
            check(program, jit)
        except Exception:
            call = f"print([t.numpy() for t in {'td.jit(program)' if jit else 'program'}(*inputs())])"
            problem = "".join(f"# {line}\n" for line in traceback.format_exc(-4).splitlines())
            return f"# Seed {seed}, {length} steps\n{program.source}\n{call}\n{problem}"
        return None

    whole = attempt(steps)
    return whole and next(filter(None, map(attempt, range(1, steps))), whole)


def main():
    parser = argparse.ArgumentParser(description="Checks random tensor programs against NumPy.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--large", action="store_true", help="100,000 elements or more, so that threads are used")
    parser.add_argument("--jit", action="store_true", help="also trace and replay each program")
    options = parser.parse_args()
    failed = []
    with td.Context(VERIFY=1):
        for seed in range(options.start, options.stop):
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # Names the seed if the process crashes.
            if report := failure(seed, options.steps, options.large, options.jit):
                failed.append(seed)
                print(report, flush=True)
    print(f"{len(failed)} of {options.stop - options.start} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
