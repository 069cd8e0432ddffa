"""Learning-rate schedules, to give an optimiser as `lr`: `AdamW(params, lr=warmup(cosine(3e-4, 900), 100))`.

A schedule is any function from the number of steps taken so far, an int32 tensor, to a tensor of one rate. It is part
of the step's graph, so it works under `jit` and resumes with the optimiser's state.
"""

import math

from treadle import ArgumentError, Tensor
from treadle.nn.optim.base import Schedule

__all__ = ["cosine", "linear", "one_cycle", "step_decay", "warmup"]


def _require_steps(name: str, steps: float) -> None:
    if not steps > 0:
        raise ArgumentError(f"{name} needs a positive number of steps, got {steps}.")


def linear(lr: float, steps: int, final_lr: float = 0.0) -> Schedule:
    """Goes from `lr` to `final_lr` in a straight line over `steps`, then stays there."""
    _require_steps("linear", steps)
    return lambda step: final_lr + (lr - final_lr) * ((steps - step).maximum(0) / steps)


def cosine(lr: float, steps: float, final_lr: float = 0.0) -> Schedule:
    """Goes from `lr` to `final_lr` along half a cosine wave over `steps`, then stays there."""
    _require_steps("cosine", steps)

    def rate(step: Tensor) -> Tensor:
        angle = (step.float() / steps).clamp(0, 1) * (math.pi / 2)
        return lr * angle.cos().square() + final_lr * angle.sin().square()

    return rate


def step_decay(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """Starts at `lr`, and is multiplied by `gamma` after every `step_size` steps."""
    _require_steps("step_decay", step_size)
    return lambda step: lr * gamma ** (step // step_size).float()


def warmup(schedule: float | Schedule, steps: int) -> Schedule:
    """Rises in `steps` equal steps to the first rate of `schedule`, and then starts it. A number is a constant rate."""
    if steps < 0:
        raise ArgumentError(f"warmup needs 0 or more steps, got {steps}.")

    def rate(step: Tensor) -> Tensor:
        after = schedule((step - steps).maximum(0)) if callable(schedule) else schedule
        return ((step + 1) / max(steps, 1)).minimum(1) * after

    return rate


def one_cycle(
    max_lr: float, total_steps: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> Schedule:
    """The rates of PyTorch's `OneCycleLR`; momentum is not cycled.

    It rises from `max_lr / div_factor` for the fraction `pct_start` of the steps, then falls to that first rate over
    `final_div_factor`, each along half a cosine wave.
    """
    _require_steps("one_cycle", total_steps)
    if not 0 <= pct_start < 1:
        raise ArgumentError(f"one_cycle needs pct_start from 0 up to but without 1, got {pct_start}.")
    if not (div_factor > 0 and final_div_factor > 0):
        raise ArgumentError(f"one_cycle needs positive factors to divide by, got {div_factor} and {final_div_factor}.")
    first, peak = max_lr / div_factor, pct_start * total_steps - 1
    fall = cosine(max_lr, total_steps - 1 - peak, first / final_div_factor)
    if peak <= 0:
        return lambda step: fall(step - peak)
    rise = cosine(first, peak, max_lr)
    return lambda step: (step.float() < peak).where(rise(step), fall(step - peak))
