"""Random tensor programs, whose inputs are sharded at random, against NumPy."""

import itertools
import random
from typing import NamedTuple

import treadle as td
from fuzz import shrinking
from fuzz.program_generator import Program
from fuzz.programs import check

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


class Case(NamedTuple):
    seed: int
    devices: tuple[str, ...]
    steps: int
    large: bool
    algorithm: str
    jit: bool

    def check(self):
        with td.Context(ALLREDUCE=self.algorithm):
            check(sharded_program(self.seed, self.devices, self.steps, self.large), self.jit)

    def simpler(self):
        return (self._replace(steps=steps) for steps in range(1, self.steps))

    def source(self):
        call = f"print([t.numpy() for t in {'td.jit(program)' if self.jit else 'program'}(*inputs())])"
        program = sharded_program(self.seed, self.devices, self.steps, self.large)
        return f"# {self}\n{program.source}\nwith td.Context(ALLREDUCE={self.algorithm!r}):\n    {call}"


def _case(seed, kind, steps=12, large=False, devices=None):
    return Case(seed, devices or group(kind, 2 + seed // 3 % 3), steps, large, ALGORITHMS[seed % 3], seed % 2 == 1)


def draw(seed):
    """Most are on REF, which checks partitioning without compiling."""
    return _case(seed, "CPU" if seed % 11 == 0 else "REF")


def failure(seed, kind="REF", steps=12, large=False, devices=None):
    return shrinking.failure(_case(seed, kind, steps, large, devices))
