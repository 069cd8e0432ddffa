"""Heuristics: whole schedules, chosen from a kernel's strides and the target's description. They only choose opts."""

from treadle.kernel.form import Kernel
from treadle.kernel.heuristics.contraction import as_contraction, schedule_contraction
from treadle.kernel.heuristics.general import schedule_general
from treadle.kernel.heuristics.tuner import Tuner
from treadle.kernel.target import Target


def tuned(kernel: Kernel, target: Target) -> Kernel:
    tuner = Tuner(kernel, target)
    if contraction := as_contraction(kernel):
        schedule_contraction(tuner, contraction)
    else:
        schedule_general(tuner)
    return tuner.kernel
