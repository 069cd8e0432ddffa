"""Random custom kernels are refused, or give what their statements mean when each runs at all its points at once."""

import itertools
import random
from typing import NamedTuple

import numpy as np

import treadle as td
from fuzz.shrinking import call_of, without_each
from treadle import AxisType, Tensor
from treadle.support.errors import KernelError

AXES, EXTENT, SIZE = "ijtb", 2, 4
POINTS = [dict(zip(AXES, values)) for values in itertools.product(range(EXTENT), repeat=len(AXES))]


def random_program(rng):
    """Groups of (target, address, [(source, address)], reduced axis). A group may be the body of a loop over `n`."""

    def address(names):
        first, second = rng.sample(names, 2)
        return rng.choice(["0", first, first, f"3 - {first}", f"{first} + 1", *[f"2 * {first} + {second}"] * 2])

    def statement(names):
        target = rng.choice(["s", "s", "r", "r", "out"])
        place = address([name for name in names if name not in {"s": "b", "r": "bt", "out": ""}[target]])
        sources = [(rng.choice(["x", "x", "s", "r", target]), address(names)) for _ in range(rng.randint(1, 2))]
        return target, place, sources, rng.choice([None, None, None, rng.choice("ijt")])

    loops = [rng.random() < 0.4 for _ in range(rng.randint(1, 3))]
    return [(loop, [statement([*AXES, *"n" * loop]) for _ in range(rng.randint(1, 2))]) for loop in loops]


@td.custom_kernel
def kernel(k, x, program, roles, extent):
    buffers = {"x": x, "s": k.local(SIZE), "r": k.registers(SIZE), "out": k.output(SIZE)}
    extents = [extent if role in (AxisType.LOOP, AxisType.GLOBAL) else EXTENT for role in roles]
    axes = dict(zip(AXES, map(k.axis, extents, roles, AXES)))
    buffers["s"][:], buffers["r"][:], last = 1, 2, k.output((*extents, SIZE))
    if not any(target == "out" for _, group in eval(program) for target, *_ in group):
        buffers["out"][0] = 0
    for is_loop, group in eval(program):
        for n in k.loop(extent, name="n") if is_loop else [0]:
            for target, place, sources, over in group:
                value = sum(buffers[name][eval(at, dict(axes, n=n))] for name, at in sources)
                value.reduce_into(buffers[target][eval(place, dict(axes, n=n))], axes[over] if over else ())
    last[tuple(axes.values())] = buffers["s"] + 100 * buffers["r"]
    return buffers["out"], last


def meaning(x, program):
    """Every point has its own copy of each buffer. A store reaches the copies along the axes in its address."""
    starts = {"x": x, "s": np.ones(SIZE), "r": np.full(SIZE, 2.0), "out": np.zeros(SIZE)}
    buffers = {name: np.tile(start, (EXTENT,) * len(AXES) + (1,)) for name, start in starts.items()}
    for is_loop, group in program:
        for n, (target, place, sources, over) in itertools.product(range(EXTENT if is_loop else 1), group):
            stored = buffers[target].copy()
            for point in POINTS:
                terms = [{**point, over: value} for value in range(EXTENT)] if over else [point]
                copies = [slice(None) if name in place else point[name] for name in AXES]
                stored[(*copies, eval(place, dict(point, n=n)))] = sum(
                    buffers[name][(*term.values(), eval(at, dict(term, n=n)))] for term in terms for name, at in sources
                )
            buffers[target] = stored
    return buffers["out"].reshape(-1, SIZE)[0], buffers["s"] + 100 * buffers["r"]


class Case(NamedTuple):
    program: list
    roles: tuple[str, ...]
    device: str
    varies: bool = False
    """Whether serial loops and tasks have a run-time extent, and the last result run-time strides."""

    def check(self):
        """Whether the kernel was accepted."""
        x = np.array([3, 17, 71, 293], np.float32)
        with td.Context(DEV=self.device, **({"TARGET": "sm_80"} if self.device == "SIM" else {})):
            try:
                arguments = Tensor(x), repr(self.program), tuple(AxisType[role] for role in self.roles)
                if self.varies:
                    results = td.jit(kernel)(*arguments, td.Variable("extent", 0, 5).bind(EXTENT))
                else:
                    results = kernel(*arguments, EXTENT)
            except KernelError:
                return False
            for found, expected in zip(results, meaning(x, self.program)):
                np.testing.assert_allclose(found.numpy(), expected, rtol=1e-6, err_msg=str(self))
        return True

    def simpler(self):
        return (self._replace(program=fewer) for fewer in without_each(self.program))

    source = call_of


def draw(seed, device=None):
    device, rng = device or ("SIM", "CPU")[seed % 2], random.Random(seed)
    threads = "LOCAL" if device == "SIM" else "LOOP"
    program, roles = random_program(rng), ("LOOP", rng.choice(["LOOP", "UPCAST", threads]), threads, "GLOBAL")
    return Case(program, roles, device, varies=rng.random() < 0.25)
