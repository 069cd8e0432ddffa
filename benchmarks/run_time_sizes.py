"""Kernels whose sizes are run-time values, beside the same kernels compiled for one size."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.kernels import Function, normal
from benchmarks.ops import method_ops
from benchmarks.work import FIXED, Amount, Runner

TIMED_ROWS = (1, 3, 16, 61, 128, 509, 1024, 2047, 4096)
WARM_ROWS = (2, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560, 5120)
"""None is timed, so code that is tuned for the first size of its class gains nothing by that."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Family:
    """A kernel for any number of rows."""

    function: Function
    """Takes `ops`, then the operands, then the weights."""
    shapes: Callable[[int], list[Shape]]
    """Of the operands."""
    amount: Callable[[int], Amount]
    weights: tuple[Shape, ...] = ()
    """The function captures them, as a model does, so their sizes are constants."""


@dataclass(frozen=True)
class AtSize:
    family: Family
    rows: int

    @property
    def label(self) -> str:
        return "x".join(map(str, self.family.shapes(self.rows)[0]))

    @property
    def amount(self) -> Amount:
        return self.family.amount(self.rows)

    def prepare(self, engine: str) -> Runner:
        jitted = _jitted(self.family) if engine == FIXED else _warm_for_any_size(self.family)
        return Runner(functools.partial(jitted, *_operands(self.family, self.rows)))


def _operands(family: Family, rows: int) -> list[Any]:
    import treadle as td

    generator = np.random.default_rng(0)
    return [td.Tensor(normal(generator, shape)).realize() for shape in family.shapes(rows)]


def _jitted(family: Family, **options: bool) -> Callable[..., Any]:
    import treadle as td

    ops, generator = method_ops(td.Tensor), np.random.default_rng(1)
    weights = [td.Tensor(normal(generator, shape)) for shape in family.weights]
    return td.jit(lambda *operands: family.function(ops, *operands, *weights), **options)


@functools.cache
def _warm_for_any_size(family: Family) -> Callable[..., Any]:
    jitted = _jitted(family, dynamic=True)
    for rows in WARM_ROWS:
        jitted(*_operands(family, rows))
    return jitted
