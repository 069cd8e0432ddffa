"""Faults planted in the compiler. `python -m fuzz.planted` prints what a worker makes of each, as JSON."""

import json
from typing import NamedTuple
from unittest import mock

import numpy as np

import treadle as td
from fuzz.varying import with_sizes
from fuzz.worker import Worker
from treadle import Opt, OptOps, Tensor, Variable
from treadle.backends.llvm.access import VectorMemory
from treadle.kernel.ir.expression import Space

ROWS, COLUMNS, DEPTH = 3, 5, 7
BUFFERS = {
    "input": lambda storage: _least(storage) == ROWS * DEPTH,
    "temporary": lambda storage: _least(storage) == DEPTH * COLUMNS and storage.space is not Space.LOCAL,
    "staged": lambda storage: storage.space is Space.LOCAL,
    "result": lambda storage: _least(storage) == ROWS * COLUMNS,
}


def _least(storage):
    return storage.size - storage.shortfall


class Stray(NamedTuple):
    """Every access to one buffer is `skip` elements out. No value is looked at, so only a guard can tell."""

    buffer: str
    skip: int
    is_in_loop: bool = False
    varies: bool = False
    """Whether the rows and columns are run-time sizes, at the low end of their ranges."""

    def check(self):
        plain = VectorMemory.pointer
        rows, columns = (Variable("n", size, 16).bind(size) if self.varies else size for size in (ROWS, COLUMNS))

        def pointer(memory, storage, address, point):
            is_chosen = storage.space is not Space.REGISTER and BUFFERS[self.buffer](storage)
            return plain(memory, storage, address + self.skip * is_chosen, point)

        left = with_sizes(Tensor(np.ones((ROWS, DEPTH), np.float32)), (rows, DEPTH))

        def product(step):
            temporary = (Tensor(np.ones((DEPTH, 1), np.float32)) + Tensor.arange(columns) * step).contiguous()
            return (left @ temporary).contiguous(opts=[Opt(OptOps.STAGE, 0, "in1")])

        with mock.patch.object(VectorMemory, "pointer", pointer), td.Context(**{"THREADS": 1} if self.varies else {}):
            (td.loop(2, product, reduce="sum") if self.is_in_loop else product(1)).realize()

    def simpler(self):
        return [self._replace(is_in_loop=False)] if self.is_in_loop else []

    def source(self):
        return repr(self)


CASES = [Stray("input", 0), *(Stray(name, skip) for name in BUFFERS for skip in (1, -1)), Stray("temporary", 1, True)]
CASES += [Stray("input", 0, varies=True), *(Stray(name, 1, varies=True) for name in ("input", "temporary", "result"))]


def draw(seed):
    return CASES[seed]


if __name__ == "__main__":
    reports = []
    for seed in range(len(CASES)):
        reports.append((worker := Worker()).failure(draw, seed))
        worker.stop()
    print(json.dumps(reports))
