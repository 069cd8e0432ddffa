"""Which operands of a traced function a gradient of each of its outputs would reach."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from treadle.lazy.autograd import differentiable_order
from treadle.lazy.history import Provenance, Provenances, history
from treadle.lazy.value import Value
from treadle.support.bits import set_bits

FEWEST_SHARED = 8
"""Fewer ancestors are listed faster than a junction is made."""
LOOK_BACK = 8
"""How many of the latest junctions are tried as the base of a new one."""


class Ancestry:
    """The ancestors of each output: the operands that its gradient would reach.

    Each layer's output has all the ancestors of the one before. A junction stands for those, so that the history of a
    call grows with its layers, and not with their square.
    """

    def __init__(self, outputs: list[Value], operands: dict[Value, int]) -> None:
        masks: dict[Value, int] = {}
        for value in differentiable_order(outputs):
            own = 1 << operands[value] if value in operands and value.dtype.is_inexact else 0
            sources = (masks.get(each, 0) for each in value.differentiable_sources)
            masks[value] = functools.reduce(operator.or_, sources, own)
        self.masks = [masks[value] for value in outputs]
        """For each output, a bit for each ancestor."""
        self._junctions: list[list[int]] = []
        """The sources of each junction. Junctions are numbered after the operands."""
        joined: dict[int, int] = {}
        for mask in sorted({mask for mask in self.masks if mask.bit_count() >= FEWEST_SHARED}, key=int.bit_count):
            latest = itertools.islice(reversed(joined), LOOK_BACK)
            base = next((each for each in latest if each & mask == each), 0)
            self._junctions.append(set_bits(mask & ~base) + ([joined[base]] if base else []))
            joined[mask] = len(operands) + len(joined)
        self._sources = [[joined[mask]] if mask in joined else set_bits(mask) for mask in self.masks]

    def made_from(self, operands: Sequence[Value]) -> list[Provenances]:
        """The history of each output of one call."""
        provenances: list[Provenance] = []
        for value in operands:
            if value.sources and not value.made_from:
                history.remember([value])
            provenances.append(value.provenance or history.provenance(value))
        for sources in self._junctions:
            provenances.append(history.junction(tuple(map(provenances.__getitem__, sources))))
        return [tuple(map(provenances.__getitem__, sources)) for sources in self._sources]
