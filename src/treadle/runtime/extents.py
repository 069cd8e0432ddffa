"""What the sizes of one run come to: the bytes of its blocks, and the bounds of its loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.ir.formulas import formula
from treadle.ir.graph import symbols_in
from treadle.ir.index import Index, Symbol, high, substitute
from treadle.runtime.program import Program, loops


class Extents(NamedTuple):
    block_bytes: list[int]
    trips: Sequence[int]
    """For each of the program's `loops`."""
    transfers: int


def is_fixed(program: Program) -> bool:
    return not symbols_in((program.blocks, *(loop.trips for loop in loops(program.steps))))


def extents_function(program: Program, count: int) -> Callable[[Sequence[int]], Extents]:
    """Gives the extents for the values of the program's `count` variables.

    What depends on a loop's counter is taken at its greatest.
    """
    variables, repeats = program.integers[:count], loops(program.steps)
    block_sizes = tuple(own for _, own in program.blocks)
    wanted = block_sizes, tuple(loop.trips for loop in repeats), program.transfers
    if symbols_in(wanted) <= {*variables}:
        values: Callable[..., Any] = formula(wanted, variables) if symbols_in(wanted) else lambda *_: wanted

        def by_formula(sizes: Sequence[int]) -> Extents:
            blocks, trips, transfers = values(*sizes)
            return Extents([max(0, *own) for own in blocks], trips, transfers)

        return by_formula

    def by_bounds(sizes: Sequence[int]) -> Extents:
        known: dict[Symbol, Index] = dict(zip(variables, sizes))

        def greatest(index: Index) -> int:
            return max(high(substitute(index, known)), 0)

        trips = []
        for loop in repeats:
            trips.append(greatest(loop.trips))
            known[program.integers[loop.counter]] = Symbol(f"counter{loop.counter}", 0, max(trips[-1] - 1, 0)).index
        return Extents([max(map(greatest, own)) for own in block_sizes], trips, greatest(program.transfers))

    return by_bounds
