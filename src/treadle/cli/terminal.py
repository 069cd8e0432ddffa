"""Internal: reading prompts from standard input, and showing a generation on a terminal."""

import io
import itertools
import re
import sys

import treadle as td
from treadle import models

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Every control character but tab and newline. With these, text could move the cursor or write to the clipboard."""


def tolerate_bad_input() -> None:
    """Makes standard input give a byte that it cannot decode as a surrogate, so that an error can say where it is."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")


def tolerate_any_output(line_buffering: bool | None = None) -> None:
    """Makes standard output replace a character that its encoding lacks, since a model may write any."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=line_buffering)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, as in `\\x1b`."""
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Progress:
    """The text beside the spinner, which Rich draws again several times a second."""

    def __init__(self) -> None:
        self._before = td.counters.compiled

    @property
    def compiled(self) -> int:
        return td.counters.compiled - self._before

    def __rich__(self) -> str:
        return f"Compiling for this machine: {self.compiled} kernels" if self.compiled else "Reading the prompt"


def opening_with_progress(generation: models.Generation) -> list[str]:
    """The first text, computed under a spinner."""
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    progress = _Progress()
    with Live(Spinner("dots", progress), console=Console(stderr=True), transient=True, redirect_stdout=False):
        opening = list(itertools.islice(generation, 1))
        if progress.compiled:  # Then the second token will need compiling too, and text would tear the spinner.
            opening += itertools.islice(generation, 1)
    return opening
