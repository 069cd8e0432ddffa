"""The user's lines, each stored once in the page."""

from __future__ import annotations

import os
from typing import Any, TypeAlias

from treadle.support.origins import Line, Origin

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
        lines = [{**line._asdict(), "file": os.path.basename(line.path)} for line in self._lines]
        return {"places": places, "lines": lines}
