"""Random tensor programs, in every dtype and with exact results, against NumPy."""

import random
from typing import NamedTuple

import numpy as np

import treadle as td
from fuzz import shrinking
from fuzz.program_generator import Program, is_float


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


class Case(NamedTuple):
    seed: int
    steps: int
    large: bool
    """100,000 elements or more, so that threads are used."""
    jit: bool

    def check(self):
        check(Program(self.seed, self.steps, self.large), self.jit)

    def simpler(self):
        return (self._replace(steps=steps) for steps in range(1, self.steps))

    def source(self):
        call = f"print([t.numpy() for t in {'td.jit(program)' if self.jit else 'program'}(*inputs())])"
        return f"# {self}\n{Program(self.seed, self.steps, self.large).source}\n{call}"


def draw(seed):
    choose = random.Random(seed)
    return Case(seed, choose.randint(6, 16), choose.random() < 0.15, choose.random() < 0.3)


def failure(seed, steps=12, large=False, jit=False):
    return shrinking.failure(Case(seed, steps, large, jit))
