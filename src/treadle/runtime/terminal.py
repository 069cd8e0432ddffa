"""What is shown only on a terminal: kernel names coloured by role, and a progress bar."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from treadle.ir.opt import AxisType
from treadle.kernel.ir.stages import Kernel
from treadle.kernel.ir.text import kernel_text

_RED, _GREEN, _YELLOW, _BLUE, _MAGENTA, _CYAN = range(31, 37)
_BRIGHT = 60
COLOURS = {
    AxisType.GLOBAL: _BLUE,
    AxisType.THREAD: _BLUE,
    AxisType.LOCAL: _CYAN,
    AxisType.WARP: _CYAN + _BRIGHT,
    AxisType.REDUCE: _RED,
    AxisType.GROUP_REDUCE: _RED + _BRIGHT,
    AxisType.UPCAST: _YELLOW,
    AxisType.UNROLL: _MAGENTA,
    AxisType.VECTOR: _GREEN,
}
"""ANSI codes. A serial loop over outputs keeps the terminal's own colour."""


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def coloured(name: str, roles: Sequence[AxisType], stream: TextIO) -> str:
    """A kernel's name, which ends in an extent for each of `roles`, as it should be written to `stream`."""
    if os.environ.get("NO_COLOR") or not _is_terminal(stream):
        return name
    stem, *extents = name.rsplit("_", len(roles))
    if len(extents) != len(roles) or not all(extent[:1].isdigit() for extent in extents):
        return name
    parts = (f"\x1b[{COLOURS[role]}m{text}\x1b[0m" if role in COLOURS else text for text, role in zip(extents, roles))
    return "_".join([stem, *parts])


def shown_name(kernel: Kernel, stream: TextIO) -> str:
    return coloured(kernel.name, [axis.type for axis in kernel.axes], stream)


def shown_text(kernel: Kernel, stream: TextIO) -> str:
    return kernel_text(kernel).replace(f" {kernel.name}(", f" {shown_name(kernel, stream)}(", 1)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, str], None]]:
    """Gives a function of the fraction done and a note. Only that draws, since a drawing thread would upset timings."""
    if not _is_terminal(sys.stderr):
        yield lambda done, note: None
        return
    from rich.console import Console  # Slow to import.
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), "{task.fields[note]}"
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=1, note="")
        yield lambda done, note: progress.update(task, completed=done, note=note, refresh=True)
