"""Heuristics: whole schedules, chosen from a kernel's strides and the target's description. They only choose opts."""

from collections.abc import Iterator

from treadle.kernel.ir.stages import Kernel
from treadle.kernel.tuning.blocks import block_schedules
from treadle.kernel.tuning.chain import row_axis, schedule_chain
from treadle.kernel.tuning.contraction import best_tiles, schedule_contraction
from treadle.kernel.tuning.general import schedule_general
from treadle.kernel.tuning.tiles import as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.kernel.tuning.units import use_tile_unit, use_vector_unit
from treadle.targets.target import Target


def _on_vector_units(kernel: Kernel, target: Target) -> Kernel:
    tuner = Tuner(kernel, target)
    for place in range(-len(kernel.stages), 0):
        use_vector_unit(tuner, place)
    return tuner.kernel


def _cpu_schedules(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    if len(kernel.stages) == 1 and use_tile_unit(tuner := Tuner(kernel, target), -1):
        yield tuner.kernel
    if axis := row_axis(kernel):
        schedule_chain(tuner := Tuner(kernel, target), axis)
        yield tuner.kernel
    kernel = _on_vector_units(kernel, target)
    if len(kernel.stages) == 1 and (contraction := as_contraction(kernel, kernel.stages[0])):
        for tile in best_tiles(contraction, target, target.threads):
            schedule_contraction(tuner := Tuner(kernel, target), contraction, tile)
            yield tuner.kernel
    schedule_general(tuner := Tuner(kernel, target))
    yield tuner.kernel


def schedules(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    """Whole schedules of different kinds, the likeliest to be fast first."""
    if target.has_work_groups:
        return iter(block_schedules(kernel, target))
    return _cpu_schedules(kernel, target)


def tuned(kernel: Kernel, target: Target) -> Kernel:
    return next(schedules(kernel, target))
