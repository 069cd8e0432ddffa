"""What the sizes of one run come to: the bytes of its blocks, and the bounds of its loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.index import Index, Symbol, evaluate, high, substitute, symbols
from treadle.runtime.program import Program, Repeat, Step


class Extents(NamedTuple):
    block_bytes: list[int]
    trips: list[int]
    """For each of `loops`."""
    transfers: int


def loops(steps: Sequence[Step]) -> list[Repeat]:
    """All of them, each before those inside it."""
    return [each for step in steps if isinstance(step, Repeat) for each in (step, *loops(step.steps))]


def is_fixed(program: Program) -> bool:
    sizes = [size for _, own in program.blocks for size in own]
    return all(isinstance(each, int) for each in (*sizes, *(loop.trips for loop in loops(program.steps))))


def extents_of(program: Program, repeats: Sequence[Repeat], sizes: Sequence[int]) -> Extents:
    """What depends on a loop's counter is taken at its greatest."""
    values = dict(zip(program.integers, sizes))
    counters: dict[Symbol, Index] = {}

    def greatest(index: Index) -> int:
        if counters and not symbols(index).isdisjoint(counters):
            return max(high(substitute(index, {**values, **counters})), 0)
        return max(evaluate(index, values), 0)

    trips = []
    for loop in repeats:
        trips.append(greatest(loop.trips))
        counters[program.integers[loop.counter]] = Symbol(f"counter{loop.counter}", 0, max(trips[-1] - 1, 0)).index
    return Extents([max(map(greatest, own)) for _, own in program.blocks], trips, greatest(program.transfers))
