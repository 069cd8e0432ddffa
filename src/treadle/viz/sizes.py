"""What only the runs of a plan decide: its run-time sizes, and how often its loops go round."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle.ir.graph import symbols_in
from treadle.ir.index import Symbol
from treadle.ir.node import Node, type_text
from treadle.ir.ops import Op
from treadle.planner.plan import Repetition, innermost
from treadle.support.memory import Array
from treadle.support.recorder import Tally
from treadle.viz.places import Json


def ranges(symbols: Iterable[Symbol]) -> list[Json]:
    return [{"name": each.name, "low": each.low, "high": each.high} for each in sorted(symbols, key=str)]


def size_class(written: Sequence[Node], tallies: Sequence[Tally]) -> list[Json]:
    """The range of each size that a plan leaves open, the first type that has it, and the values that it ran with."""
    types: dict[Symbol, str] = {}
    for node in sorted(written, key=lambda each: each.op is not Op.PARAMETER):
        for symbol in symbols_in(node.shape):
            types.setdefault(symbol, type_text(node.dtype, node.shape))
    seen: set[tuple[Symbol, int]] = set()
    for tally in tallies:
        seen.update(*tally.counts)
    return [
        bounds | {"type": types[symbol], "values": sorted(value for each, value in seen if each == symbol)}
        for symbol, bounds in zip(sorted(types, key=str), ranges(types))
    ]


def is_counted(loop: Repetition) -> bool:
    """Whether the loop always makes the same number of iterations."""
    return isinstance(loop.trips, int) and loop.condition is None


def iterations(loop: Repetition, entries: int | None, counts: Array) -> int | None:
    """The total iterations of a loop that began `entries` times, or None if they cannot be known.

    `counts` says how often each of the loop's innermost calls ran.
    """
    own, first = [], 0
    for call in loop.calls:
        if not call.loop:
            own.append(int(counts[first]))
        first += len(innermost([call]))
    if own:
        return max(own)
    if entries is None or not is_counted(loop):
        return None
    return entries * int(loop.trips)
