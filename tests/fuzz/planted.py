"""Faults planted in the compiler. `python -m fuzz.planted` prints what a worker makes of each, as JSON."""

import json
from typing import NamedTuple
from unittest import mock

import numpy as np

import treadle as td
from fuzz.worker import Worker
from treadle import Opt, OptOps, Tensor
from treadle.backends.llvm.access import VectorMemory
from treadle.kernel.ir.expression import Space

ROWS, COLUMNS, DEPTH = 3, 5, 7
BUFFERS = {
    "input": lambda storage: storage.size == ROWS * DEPTH,
    "temporary": lambda storage: storage.size == DEPTH * COLUMNS and storage.space is not Space.LOCAL,
    "staged": lambda storage: storage.space is Space.LOCAL,
    "result": lambda storage: storage.size == ROWS * COLUMNS,
}


class Stray(NamedTuple):
    """Every access to one buffer is `skip` elements out. No value is looked at, so only a guard can tell."""

    buffer: str
    skip: int
    is_in_loop: bool = False

    def check(self):
        plain = VectorMemory._pointer

        def pointer(memory, storage, address, point):
            is_chosen = storage.space is not Space.REGISTER and BUFFERS[self.buffer](storage)
            return plain(memory, storage, address + self.skip * is_chosen, point)

        def product(step):
            temporary = (Tensor(np.ones((DEPTH, 1), np.float32)) + Tensor.arange(COLUMNS) * step).contiguous()
            return (Tensor(np.ones((ROWS, DEPTH), np.float32)) @ temporary).contiguous(
                opts=[Opt(OptOps.STAGE, 0, "in1")]
            )

        with mock.patch.object(VectorMemory, "_pointer", pointer):
            (td.loop(2, product, reduce="sum") if self.is_in_loop else product(1)).realize()

    def simpler(self):
        return [self._replace(is_in_loop=False)] if self.is_in_loop else []

    def source(self):
        return repr(self)


CASES = [Stray("input", 0), *(Stray(name, skip) for name in BUFFERS for skip in (1, -1)), Stray("temporary", 1, True)]


def draw(seed):
    return CASES[seed]


if __name__ == "__main__":
    reports = []
    for seed in range(len(CASES)):
        reports.append((worker := Worker()).failure(draw, seed))
        worker.stop()
    print(json.dumps(reports))
