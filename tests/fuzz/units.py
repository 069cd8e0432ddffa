"""Products of narrow values on every matrix unit of a CPU, scheduled by the heuristics or by random opts."""

import random
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
from emulation.tiles import TileEmulator

import treadle as td
from fuzz.opts import Draw, random_opts
from fuzz.shrinking import call_of, without_each
from fuzz.varying import with_sizes
from treadle import KernelOptError, Opt, OptOps, Tensor
from treadle.kernel.tuning import tuned, units
from treadle.runtime import kernels
from treadle.targets.target import runs_here, target_for

TARGETS = ["host", "sse2", "avx2", "avx512", "avxvnni", "avx512vnni", "neondot", *["avx512bf16"] * 2, *["amx"] * 4]
SIZES = [1, 3, 8, 13, 16, 17, 32, 33, 48, 64, 70]


class Factors:
    """Random factors, each as a tensor of the sum's dtype and as an exact array."""

    def __init__(self, draw, is_float):
        self.draw, self.choose, self.is_float = draw, draw.random.choice, is_float

    def sizes(self, count):
        return [self.draw.varying(size) if size > 1 else 1 for size in map(int, self.choose(SIZES, count))]

    def _stored(self, values, shape):
        """In either order in memory."""
        if self.choose(2):
            return with_sizes(Tensor(values), shape)
        return with_sizes(Tensor(values.swapaxes(-1, -2).copy()), (*shape[:-2], shape[-1], shape[-2])).transpose(-1, -2)

    def __call__(self, *shape):
        numbers, generator = [*map(int, shape)], self.draw.random
        if self.is_float:
            wide = generator.uniform(-1, 1, numbers).astype(np.float32)
            narrow = wide.astype(ml_dtypes.bfloat16)
            stored = self._stored(wide if self.choose(2) else narrow, shape)
            return stored.cast("bfloat16").float(), narrow.astype(np.float64)
        dtype = self.choose(["int8", "uint8"] * 3 + ["int16"])
        limits = np.iinfo(dtype)
        values = generator.integers(limits.min, limits.max + 1, numbers).astype(dtype)
        values[generator.random(numbers) < self.choose([0, 0.9])] = self.choose([limits.min, limits.max])
        tensor, exact = self._stored(values, shape).int(), values.astype(np.int64)
        match self.choose(["plain", "plain", "number", "rows", "columns", "masked"]):
            case "number":
                return tensor - 131, exact - 131
            case "rows":
                return tensor - tensor[..., :1].cast(dtype).contiguous().int(), exact - exact[..., :1]
            case "columns":
                return tensor - tensor[..., :1, :].cast(dtype).contiguous().int(), exact - exact[..., :1, :]
            case "masked":
                mask = int(self.choose([15, 127]))
                return tensor & mask, exact & mask
        return tensor, exact


def matmul(factors):
    m, n, k = factors.sizes(3)
    batch = [2] * int(factors.choose(2))
    (x, a), (y, b) = factors(*batch, m, k), factors(*batch[: factors.choose(2)], k, n)
    return x @ y + 1, a @ b + 1


def long_sum(factors):
    k = factors.draw.varying(int(factors.choose([1030, 2304, 4200])))
    (x, a), (y, b) = factors(17, k), factors(k, 16)
    return x @ y, a @ b


def gram(factors):
    x, a = factors(*factors.sizes(2))
    return x @ x.T, a @ a.T


def convolution(factors):
    inputs, outputs, width, step = (
        int(factors.choose(each)) for each in ([3, 8, 32, 36], [5, 16, 24], [7, 18], [1, 2])
    )
    (x, a), (w, b) = factors(1, inputs, 6, factors.draw.varying(width)), factors(outputs, inputs, 3, 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 2), (2, 3))
    return x.conv2d(w, stride=step, padding=1), np.einsum("bihwyx,oiyx->bohw", windows[:, :, ::step, ::step], b)


def chain(factors):
    """The steps of the first product are whole numbers, so rounding them is the same in any order of its sum."""
    m, n, k = factors.sizes(3)
    length = factors.draw.varying(int(factors.choose([40, 128, 300])))
    (x, a), (y, b), (z, c) = factors(m, k), factors(k, length), factors(length, n)
    if not factors.is_float:
        return ((x @ y) & 127) @ z, ((a @ b) & 127) @ c
    x, y = (each.round().cast("bfloat16").float() for each in (x, y))
    is_seen = Tensor.arange(length) <= 3 * Tensor.arange(m)[:, None]
    exact = np.arange(len(c)) <= 3 * np.arange(len(a))[:, None]
    return is_seen.where(x @ y, 0).cast("bfloat16").float() @ z, np.where(exact, a.round() @ b.round(), 0) @ c


PROGRAMS = [matmul, matmul, matmul, long_sum, gram, convolution, chain]


class Case(NamedTuple):
    seed: int
    target: str
    opts: list[Opt] | None
    """None leaves the schedule to the heuristics."""

    @contextmanager
    def settings(self):
        is_native = runs_here(target_for(self.target, 3))
        with (
            td.Context(VERIFY=1, PCONTIG=2, THREADS=3, TARGET=self.target, DEV="CPU" if is_native else "SIM"),
            mock.patch.object(units, "FEWEST_TILE_PRODUCTS", 0),  # The simulator is too slow for large products.
        ):
            yield

    def program(self):
        choose = random.Random(self.seed)
        draw = Draw(self.seed, self.opts, varies=choose.random() < 0.3)
        is_float = self.target in ("amx", "avx512bf16") and choose.random() < 0.6
        result, expected = choose.choice(PROGRAMS)(Factors(draw, is_float))
        return result if self.opts is None else draw.stored(result), expected

    def check(self):
        """The units that ran."""
        with self.settings():
            result, expected = self.program()
            try:
                texts = "".join(map(str, td.plan(result).calls))
            except KernelOptError:
                return set()
            used = {unit for unit in target_for(self.target, 3).dot_units if f"{unit}(" in texts}
            is_emulated = self.seed % 2 and used and all(unit.is_tiled for unit in used)
            with mock.patch.object(kernels, "simulate", TileEmulator() if is_emulated else kernels.simulate):
                actual = result.numpy()
        if result.dtype.is_float:
            np.testing.assert_allclose(actual, expected, atol=1e-5 * max(abs(expected).max(), 10))
        else:
            np.testing.assert_array_equal(actual, expected.astype(np.int32))
        return used

    def simpler(self):
        return (self._replace(opts=fewer) for fewer in without_each(self.opts or []))

    def source(self):
        return call_of(self)


def draw(seed):
    """Random opts follow a TC on this machine. The simulator is slow without lanes, so there they follow a part of the
    heuristics' schedule."""
    choose = random.Random(-seed)
    case = Case(seed, choose.choice(TARGETS), None)
    if choose.random() < 0.5:
        return case
    target = target_for(case.target, 3)
    with case.settings():
        result, _ = case._replace(opts=[]).program()
        if runs_here(target):
            unit = choose.choice([-1, choose.randrange(len(target.dot_units))])
            first = [Opt(OptOps.TC, choose.choice([0, 0, 1]), (unit, 2, choose.choice([1, 1, 2])))]
        else:
            first = [*tuned(td.plan(result).calls[-1]._request.kernel, target).opts]
        cut = choose.randint(len(first) // 2 + 1, max(len(first), 1))
        return case._replace(opts=random_opts(choose, result, first[:cut], first[cut:]))
