"""What is shown only on a terminal: a kernel's extents coloured by role, and a progress bar."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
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


def shown_name(name: str, kernel: Kernel, stream: TextIO | None = None) -> str:
    """A call's name with its kernel's extents, as `matmul[64x32x128]`. They are coloured if `stream` is a terminal."""
    has_colour = _is_terminal(stream) and not os.environ.get("NO_COLOR")
    extents = []
    for axis in kernel.axes:
        extent = f"{axis.size}" if isinstance(axis.extent, int) else f"{axis.size}v"
        extents.append(f"\x1b[{COLOURS[axis.type]}m{extent}\x1b[0m" if has_colour and axis.type in COLOURS else extent)
    return f"{name}[{'x'.join(extents)}]"


def shown_text(name: str, kernel: Kernel, stream: TextIO | None = None) -> str:
    return kernel_text(kernel).replace(f" {kernel.name}(", f" {shown_name(name, kernel, stream)}(", 1)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that draws the fraction done and a note. A thread that redrew the bar would upset timings."""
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
