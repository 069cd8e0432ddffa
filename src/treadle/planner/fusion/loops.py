"""The loops of a kernel in which a value can be staged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from treadle.ir.index import Index, Shape, product, symbols
from treadle.ir.node import Node
from treadle.ir.shape import capacity, flatten
from treadle.kernel.ir.stages import Axis, volume
from treadle.planner.fusion.groups import Use

SharedLoops: TypeAlias = dict[Axis, dict[int, Index]]
"""For each loop, the axes of a node that it walks, and the position along each."""


def staged_bytes(node: Node, loops: SharedLoops) -> int:
    return capacity(node.shape) // volume(loops) * node.dtype.itemsize


def shared_loops(shape: Shape, uses: Sequence[Use], may_merge: bool) -> SharedLoops | None:
    """The loops that walk axes of a node in every use, so that inside them nothing is repeated.

    There are none if the kernel has stages already, in other loops than these.
    """
    group = uses[0].group
    agreed = {
        number: index
        for number, index in enumerate(uses[0].position)
        if all(use.position[number] == index for use in uses)
    }
    if group.shared is None:
        return _walked(group.stages[0].output_axes, shape, agreed, may_merge)
    shared = _walked(group.shared, shape, agreed, may_merge)
    return shared if list(shared) == group.shared else None


def _walked(loops: Sequence[Axis], shape: Shape, position: dict[int, Index], may_merge: bool) -> SharedLoops:
    """Loops that visit each element of some axes once. Through a reshape, one loop may walk several, or several one."""
    found: SharedLoops = {}
    for loop in loops:
        # A candidate pairs some loops with some axes. It holds if both count through the same elements in step.
        numbers = [number for number, index in position.items() if loop.symbol in symbols(index)]
        used = frozenset().union(*(symbols(position[number]) for number in numbers))
        candidates = [([loop], [number]) for number in reversed(numbers)]
        if may_merge and numbers:
            candidates.append(([each for each in loops if each.symbol in used], numbers))
        for own, axes in candidates:
            extents, sizes = [each.extent for each in own], [shape[number] for number in axes]
            place = flatten([position[each] for each in axes], sizes)
            if product(extents) == product(sizes) and flatten([each.index for each in own], extents) == place:
                found[loop] = {number: position[number] for number in axes}
                break

    def is_complete(axes: dict[int, Index]) -> bool:
        """Whether all the loops that walk these axes were found."""
        walkers = {loop.symbol for loop, other in found.items() if other == axes}
        return all(symbols(index) <= walkers for index in axes.values())

    return {loop: axes for loop, axes in found.items() if is_complete(axes)}
