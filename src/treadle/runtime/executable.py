"""What a graph compiles to. It knows nothing of tensors, and any number of threads may run it at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

from treadle.backends.interface import Backend
from treadle.runtime.watch import watcher
from treadle.support.memory import Memory

Donations: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs (output, input): the output is the input's new value, so the input's memory may be overwritten."""


class Executable(ABC):
    overwritten: tuple[int, ...] = ()
    """The inputs whose memory a run overwrites. A run that fails has overwritten none, but a signal may come later."""
    unchanged: tuple[tuple[int, int], ...] = ()
    """Pairs (output, input) that are the same value in the same memory."""
    homes: tuple[Backend, ...] = ()
    """Where each input must lie. Empty if they may all stay where they are."""
    has_own_results = False
    """Each output lies in new memory of its own."""
    is_indivisible = False
    """No Python runs from the first write to an input until the last, so no signal's handler can come between."""

    @abstractmethod
    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        """Adds the memory of each output to `results`. It may be that of an input, or of another output.

        Python sees a signal only once native code has returned, and by then the old values are overwritten. So the
        results are not returned: a run that came to its end gives them even if it then raises.
        """


class Wrapper(Executable):
    """An executable whose `run` calls that of `shared`, and so does the same to memory."""

    def __init__(self, shared: Executable) -> None:
        self._shared = shared
        self.overwritten, self.unchanged, self.homes = shared.overwritten, shared.unchanged, shared.homes
        self.has_own_results, self.is_indivisible = shared.has_own_results, shared.is_indivisible


def run_aside(executable: Executable, inputs: Sequence[Memory], sizes: Sequence[int]) -> list[Memory]:
    """The results of a run that is part of another, or explains it. Its loops are not reported as progress."""
    memories = list(inputs)
    for number, home in enumerate(executable.homes):
        if not home.holds(memories[number]):
            memories[number] = home.adopt(memories[number])
    results: list[Memory] = []
    token = watcher.set(None)
    try:
        executable.run(memories, sizes, results)
    finally:
        watcher.reset(token)
    return results
