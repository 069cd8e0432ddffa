"""Naming the user's line in an error that is raised somewhere else."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeVar

from treadle.support.origins import Line

Error = TypeVar("Error", bound=Exception)

_NAMED_LINE = re.compile(r"^  .*:\d+, in ", re.MULTILINE)


def line_text(line: Line) -> str:
    return f"  {line.path}:{line.number}, in {line.function}" + (f": {line.text}" if line.text else "")


def with_lines(error: Error, introduction: str, lines: Iterable[Line | None]) -> Error:
    """`error`, whose message now ends in `lines`, unless it names a line already."""
    texts = [line_text(line) for line in dict.fromkeys(lines) if line]
    if texts and not _NAMED_LINE.search(str(error)):
        error.args = ("\n".join([f"{error} {introduction}", *texts]),)
    return error


def written_on(error: Error, *lines: Line | None) -> Error:
    """`error`, whose message now says that the operation at fault was written on one of `lines`."""
    introduction = "The operation was written at" if len({*lines}) == 1 else "The operation is one of those at"
    return with_lines(error, introduction, lines)
