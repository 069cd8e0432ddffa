"""One plain program, run in rounds with other sizes, offsets and scalars, against the reference evaluator.

Many numbers follow one another in the first rounds and then stop, which is what a general graph must not rely on.
"""

import random
from typing import NamedTuple

import numpy as np

import treadle as td
from fuzz.shrinking import call_of, without_each
from treadle import Tensor

ROUNDS = 8
MOST_ELEMENTS = 200_000


class Draws:
    """A statement's choices, which are the same in every round, and its numbers, which are not."""

    def __init__(self, seed, round_number, largest):
        self._seed, self._round, self._largest = seed, round_number, largest
        self.choose = random.Random(seed)

    def number(self, least, most):
        own, kind, breaks_at = self.choose.random(), self.choose.randrange(5), self.choose.randint(3, 2 * ROUNDS)
        if self._round >= breaks_at or kind == 0:
            drawn = random.Random(f"{own} {self._round}").randrange(1000)
        elif kind == 1:
            drawn = int(1000 * own)
        else:
            drawn = self._round + (kind == 2)
        return least + drawn % max(most - least + 1, 1)

    def size(self):
        return self.number(2, self._largest)

    def axis(self, x):
        return self.choose.randrange(x.ndim)

    def data(self, *shape):
        """Whole numbers in float64, so that the order of a sum matters little."""
        values = np.random.default_rng([self._seed, self._round]).integers(-4, 5, shape)
        return Tensor(values, dtype="float64")

    def part(self, x):
        """A slice of one axis."""
        axis, step = self.axis(x), self.choose.choice([1, 1, 2, 3])
        start = self.number(0, x.shape[axis] // 3)
        stop = None if self.choose.random() < 0.5 else x.shape[axis] - self.number(0, x.shape[axis] // 3)
        return (*[slice(None)] * axis, slice(start, stop, step))


def _with_size(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _concatenate(d, x):
    axis = d.axis(x)
    return x.cat(x if d.choose.random() < 0.3 else d.data(*_with_size(x, axis, d.size())), dim=axis)


def _pad(d, x):
    axis = d.axis(x)
    return x.pad([(d.number(0, 4), d.number(1, 4)) if each == axis else (0, 0) for each in range(x.ndim)], value=1)


def _write(d, x):
    y, key = x.clone(), d.part(x)
    y[key] = d.number(-9, 9) if d.choose.random() < 0.5 else x[key].flip(0)
    return y


def _write_row(d, x):
    y = x.contiguous().realize().clone()
    y[d.number(0, len(x) - 1)] = y[d.number(0, len(x) - 1)] + d.number(0, 9)
    return y


def _window(d, x):
    padded = x.pad([*[(0, 0)] * (x.ndim - 1), (2, 2)])
    return padded.unfold(-1, d.choose.randint(2, 4), d.choose.randint(1, 3)).sum(-1)


def _split(d, x):
    flat, width = x.flatten().pad([(0, 16)]), d.number(2, 8)
    return flat[: len(flat) // width * width].reshape(-1, width)


def _gather(d, x):
    axis = d.axis(x)
    positions = np.arange(d.size()) * 7 % x.shape[axis] - 1
    return x[(*[slice(None)] * axis, Tensor(positions))]


def _convolve(d, x):
    images = x.reshape(1, 1, -1, x.shape[-1])
    features = images.conv2d(d.data(2, 1, 3, 3), stride=d.choose.randint(1, 2), padding=2)
    return features.max_pool2d(2)[0]


def _attend(d, x):
    rows = x.reshape(1, -1, x.shape[-1])[:, :40].tanh()
    return rows.scaled_dot_product_attention(rows, rows, is_causal=d.choose.random() < 0.5)[0]


STATEMENTS = {
    "add": lambda d, x: x + d.data(*_with_size(x, d.axis(x), 1)),
    "scale": lambda d, x: x * (d.number(-8, 8) / 4) + d.number(0, 99),
    "clamp": lambda d, x: x.clamp(-d.number(0, 9) - 0.3, d.number(0, 9) + 0.3),
    "where": lambda d, x: (x > d.number(-3, 3) + 0.3).where(x, d.number(0, 9)),
    "integers": lambda d, x: x + (Tensor.arange(x.shape[-1]) * d.number(-9, 9) % d.number(1, 9)).double(),
    "mask": lambda d, x: (Tensor.arange(x.shape[-1]) < d.number(0, 20)).where(x, 0),
    "triangle": lambda d, x: x.reshape(-1, x.shape[-1]).triu(d.number(-3, 3)),
    "slice": lambda d, x: x[d.part(x)],
    "row": lambda d, x: x + x[d.number(0, len(x) - 1)],
    "variable": lambda d, x: x + x[td.Variable("row", 0, 1).bind(d.number(0, min(len(x) - 1, 1)))],
    "flip": lambda d, x: x.flip(d.axis(x)),
    "roll": lambda d, x: x.roll(d.number(1, 5), d.axis(x)),
    "transpose": lambda d, x: x.transpose(0, -1),
    "flatten": lambda d, x: x.flatten(),
    "reshape": lambda d, x: x.reshape(x.shape[::-1]),
    "repeat": lambda d, x: x.reshape(1, -1, x.shape[-1]).expand(d.number(2, 4), -1, -1),
    "mean": lambda d, x: x - x.mean(d.axis(x), keepdim=True),
    "max": lambda d, x: x.max(d.axis(x), keepdim=True),
    "softmax": lambda d, x: x.softmax(d.axis(x)),
    "cumsum": lambda d, x: x.cumsum(d.axis(x)),
    "matmul": lambda d, x: x @ d.data(x.shape[-1], d.size()),
    "realize": lambda d, x: x.realize(),
    **{
        function.__name__[1:]: function
        for function in (_concatenate, _pad, _write, _write_row, _window, _split, _gather, _convolve, _attend)
    },
}
WITH_TIES = ("max", "convolve")
"""Rounding may decide which of two equal values takes a gradient."""


class Case(NamedTuple):
    seed: int
    statements: tuple[tuple[str, int], ...]
    """Each has a name and a seed."""
    rank: int
    largest: int
    has_gradient: bool

    def results(self, round_number):
        draws = Draws(self.seed, round_number, self.largest)
        x = first = draws.data(*[draws.size() for _ in range(self.rank)])
        first.requires_grad = self.has_gradient
        for name, seed in self.statements:
            if x.numel() <= MOST_ELEMENTS:
                x = STATEMENTS[name](Draws(seed, round_number, self.largest), x)
        results = [x, *((x.sin().sum() + first.sum()).gradient(first) if self.has_gradient else ())]
        Tensor.realize(*results)
        return [result.numpy() for result in results]

    def check(self):
        for round_number in range(ROUNDS):
            with td.Context(DEV="REF"):
                expected = self.results(round_number)
            for actual, wanted in zip(self.results(round_number), expected, strict=True):
                slack = 1e-7 * (1 + np.abs(wanted).max())
                np.testing.assert_allclose(actual, wanted, 0, slack, err_msg=f"round {round_number}", strict=True)

    def simpler(self):
        yield from (self._replace(statements=fewer) for fewer in without_each(self.statements))
        if self.has_gradient:
            yield self._replace(has_gradient=False)

    def source(self):
        return call_of(self)


def draw(seed):
    choose = random.Random(seed)
    names = choose.choices(list(STATEMENTS), k=choose.randint(1, 5))
    statements = tuple((name, choose.randrange(10**6)) for name in names)
    has_gradient = choose.random() < 0.4 and not any(name in WITH_TIES for name in names[1:])
    return Case(seed, statements, choose.randint(1, 3), choose.choice([6, 16, 40]), has_gradient)
