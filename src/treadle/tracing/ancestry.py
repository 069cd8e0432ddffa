"""Which operands of a traced function a gradient of each of its outputs would reach."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from treadle.ir.node import Node
from treadle.lazy.history import Trail, Trails, history
from treadle.passes.autodiff.reverse import differentiable_order
from treadle.support.bits import set_bits

FEWEST_SHARED = 8
"""Fewer ancestors are listed faster than a junction is made."""
LOOK_BACK = 8


class Ancestry:
    """Each layer's output has all the ancestors of the one before. A junction stands for those, so that the history
    of a call grows with its layers, and not with their square."""

    def __init__(self, outputs: list[Node], operands: dict[Node, int]) -> None:
        masks: dict[Node, int] = {}
        for node in differentiable_order(outputs):
            own = 1 << operands[node] if node in operands and node.dtype.is_float else 0
            sources = (masks.get(each, 0) for each in node.differentiable_sources)
            masks[node] = functools.reduce(operator.or_, sources, own)
        self.masks = [masks[node] for node in outputs]
        """For each output, a bit for each ancestor."""
        self._junctions: list[list[int]] = []
        """The sources of each. They are numbered after the operands."""
        joined: dict[int, int] = {}
        for mask in sorted({mask for mask in self.masks if mask.bit_count() >= FEWEST_SHARED}, key=int.bit_count):
            base = next((each for each in [*joined][: -LOOK_BACK - 1 : -1] if not each & ~mask), 0)
            self._junctions.append(set_bits(mask & ~base) + ([joined[base]] if base else []))
            joined[mask] = len(operands) + len(joined)
        self._sources = [[joined[mask]] if mask in joined else set_bits(mask) for mask in self.masks]

    def made_from(self, operands: Sequence[Node]) -> list[Trails]:
        """The history of each output of one call."""
        trails: list[Trail] = [*history.trails(operands)]
        for sources in self._junctions:
            trails.append(history.junction(tuple(map(trails.__getitem__, sources))))
        return [tuple(map(trails.__getitem__, sources)) for sources in self._sources]
