"""Building loops in a pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from treadle.ir.index import Index, Symbol
from treadle.ir.loop import Loop, closed_loop, loop_index, stand_ins
from treadle.ir.node import Node


def looped(
    trips: Index, carries: Sequence[Node], captured: Sequence[Node], body: Callable[[Index, list[Node]], list[Node]]
) -> list[Node]:
    """A loop's last carries, and then its stacks.

    `body` gets the index, and stand-ins for the carries and the captured values. It gives the next carries, and then
    the outputs to stack.
    """
    index, inner, count = loop_index(trips), stand_ins([*carries, *captured]), len(carries)
    results = body(index.index, inner)
    return closed_loop(trips, index, dict(zip(inner, carries)), dict(zip(inner[count:], captured)), results)


def closed_with_companions(
    loop: Loop, index: Symbol, carries: Mapping[Node, Node], captured: Mapping[Node, Node], results: Sequence[Node],
    companions: Mapping[int, Node],
) -> tuple[list[Node], list[Node | None]]:  # fmt: skip
    """Closes `loop` again, with a second value beside some of its body's `results`, such as a tangent.

    `companions` has those by their results' places, which ascend. In `carries`, the companions of carries follow the
    loop's own, in the same order. Gives the loop's results, and the companion of each or None.
    """
    body, count = loop.body, loop.body.carries
    beside = list(companions.values())
    carried = len(carries) - count
    nexts = [*results[:count], *beside[:carried], *results[count:], *beside[carried:]]
    ends = closed_loop(loop.trips, index, carries, captured, nexts, body.has_condition, body.is_checkpointed)
    last_carries, stacks = ends[: len(carries)], ends[len(carries) :]
    stacked = len(results) - count
    by_place = dict(zip(companions, last_carries[count:] + stacks[stacked:]))
    return last_carries[:count] + stacks[:stacked], [by_place.get(place) for place in range(len(results))]
