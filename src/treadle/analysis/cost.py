"""What computing a value costs, and what storing it does.

The unit is the instruction, for one element: the unit of `Op.cost`. The facts about the hardware come from `Target`.
"""

from __future__ import annotations

from treadle.targets.target import Target


class CostModel:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.access = target.access_cost
        """Reading or writing an element of a stored tensor."""
        self.cheap = 3 * self.access
        """A value that costs no more is better computed twice than written once and read twice."""

    def computing(self, work: int, inputs: int) -> int:
        """An element that takes `work` instructions, and an element from each of so many stored `inputs`."""
        return work + self.access * inputs

    def storing(self, size: int, reads: float) -> float:
        """An element that is written by a kernel of `size` elements, and is then read so many times."""
        return (reads + 1) * self.access + self._target.launch_cost / size

    def is_worth_threads(self, elements: int) -> bool:
        return elements > self._target.serial_elements

    def leaves_threads_idle(self, elements: int, tasks: int) -> bool:
        """Whether `elements` in so many `tasks` make each task long, and leave half of the threads without one."""
        return elements > self._target.serial_elements * tasks and tasks <= max(self._target.threads // 2, 1)

    def fits_staging(self, nbytes: int) -> bool:
        """Whether so many bytes stay in the cache of the core that writes them."""
        return nbytes <= self._target.staging_bytes

    def reaches_memory(self, nbytes: int) -> bool:
        """Whether a stored value of this size has left every cache by the time that it is read."""
        return nbytes > self._target.shared_cache_bytes
