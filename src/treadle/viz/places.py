"""The user's lines, each stored once in the page."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from treadle.support.origins import Line, Origin
from treadle.support.recorder import Use

Json: TypeAlias = dict[str, Any]


class Places:
    """A place is a short stack of lines, innermost first, and whether the work is their gradient's."""

    def __init__(self) -> None:
        self._lines: dict[Line, int] = {}
        self._places: dict[tuple[tuple[Line, ...], bool], int] = {}

    def number(self, origin: Origin | None) -> int | None:
        if not origin or not origin.lines:
            return None
        return self._places.setdefault((origin.lines, origin.is_gradient), len(self._places))

    def tables(self) -> Json:
        places = [
            {"lines": [self._lines.setdefault(line, len(self._lines)) for line in lines], "isGradient": is_gradient}
            for lines, is_gradient in self._places
        ]
        lines = [
            {**line._asdict(), "file": os.path.basename(line.path), "isOurs": line.is_ours} for line in self._lines
        ]
        return {"places": places, "lines": lines}


class PlanPlaces:
    """A plan numbers its own places, since each stands for other lines in each of the plan's uses."""

    def __init__(self, places: Places, uses: Sequence[Use]) -> None:
        self.shared, self.uses = places, uses
        self._known: dict[object, int | None] = {}
        self._numbers: dict[tuple[int | None, ...], int] = {}
        self.table: list[tuple[int | None, ...]] = []
        """For each of the plan's places, the page's place in each use."""

    def _added(self, origin: Origin) -> int | None:
        row = tuple(self.shared.number(use.origin(origin)) for use in self.uses)
        if all(place is None for place in row):
            return None
        if row not in self._numbers:
            self._numbers[row] = len(self.table)
            self.table.append(row)
        return self._numbers[row]

    def number(self, origin: Origin | None) -> int | None:
        if origin is None:
            return None
        key = (origin.step, origin.lines, origin.is_gradient)
        if key not in self._known:
            self._known[key] = self._added(origin)
        return self._known[key]

    def in_use(self, numbers: Iterable[int], use: int) -> list[int]:
        """The page's places that some of the plan's places stand for in one use."""
        places = dict.fromkeys(self.table[number][use] for number in numbers)
        return [place for place in places if place is not None]
