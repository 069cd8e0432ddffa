"""Schedules for targets with work groups."""

from treadle.ir.opt import AxisType
from treadle.kernel.heuristics.tuner import Tuner

BLOCK_THREADS = 256


def schedule_blocks(tuner: Tuner) -> None:
    grid = [axis for axis in tuner.kernel.axes if axis.type is AxisType.GLOBAL]
    if grid and len(tuner.kernel.stages) == 1:
        tuner.split(grid[-1].name, min(grid[-1].size, BLOCK_THREADS), AxisType.LOCAL)
