"""The schedules that lie one step from a given one."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.kernel.ir.stages import TILE, Axis, Kernel
from treadle.kernel.lower.pipelining import loop_of_copy
from treadle.kernel.opts.apply import PIECES, apply_opt, apply_opts
from treadle.support.errors import KernelOptError
from treadle.targets.target import Target

Steps = tuple[Opt, ...]
"""Opts without the PADTOs that their SPLITs need, since those follow from the amounts."""

NEW_AMOUNTS = {
    AxisType.UPCAST: (2, 4),
    AxisType.UNROLL: (2, 4, 8),
    AxisType.VECTOR: (4, 8, 16),
    AxisType.THREAD: (0,),
    AxisType.LOOP: (4, 32),
    AxisType.REDUCE: (32, 128),
    AxisType.LOCAL: (4, 16, 32),
    AxisType.GROUP_REDUCE: (16, 32),
}
"""The amounts that a new SPLIT is tried with, by the role of its piece. 0 is the whole axis."""


def _steps_of(opts: Sequence[Opt]) -> Steps:
    def is_implied(opt: Opt, after: Opt) -> bool:
        return (opt.op, after.op) == (OptOps.PADTO, OptOps.SPLIT) and (opt.axis, opt.arg) == (after.axis, after.arg[0])

    return (*(opt for opt, after in itertools.pairwise(opts) if not is_implied(opt, after)), *opts[-1:])


def replayed(kernel: Kernel, steps: Steps, target: Target) -> Kernel | None:
    """`kernel` after `steps`, or None if the result breaks a limit of the target.

    Steps that no longer apply, such as those on an axis that is gone, are left out.
    """
    for step in steps:
        with suppress(KernelOptError):
            padded, amount = kernel, step.arg[0] if step.op is OptOps.SPLIT else 0
            if amount and any(axis.name == step.axis and axis.extent % amount != 0 for axis in kernel.axes):
                padded = apply_opt(kernel, Opt(OptOps.PADTO, step.axis, amount), target)
            kernel = apply_opt(padded, step, target)
    try:
        return apply_opts(kernel, (), target)
    except KernelOptError:
        return None


def _near_amounts(amount: int, role: AxisType) -> list[int]:
    """Lanes stay a power of two, and in a register tile even one row more or fewer matters."""
    amounts = {amount // 2, amount * 2}
    if role is AxisType.UPCAST:
        amounts |= {amount - 1, amount + 1}
    elif role is not AxisType.VECTOR:
        amounts |= {amount * 2 // 3, amount * 3 // 2}
    return sorted(each for each in amounts if each > 1 and each != amount)


def _resized(kernel: Kernel, steps: Steps) -> Iterator[Steps]:
    sizes = {axis.name: axis.size for axis in kernel.axes if axis.type in TILE}
    for place, step in enumerate(steps):
        args: list[Any] = []
        if step.op is OptOps.SPLIT and (amount := step.arg[0] or sizes.get(step.axis)):
            args = [(other, *step.arg[1:]) for other in _near_amounts(amount, step.arg[1])]
        elif step.op is OptOps.PIPELINE:
            args = [step.arg - 1, step.arg + 1]
        for arg in args:
            yield (*steps[:place], Opt(step.op, step.axis, arg), *steps[place + 1 :])


def _dropped(steps: Steps) -> Iterator[Steps]:
    return (steps[:place] + steps[place + 1 :] for place in range(len(steps)))


def _exchanged(steps: Steps) -> Iterator[Steps]:
    return ((*steps[:at], steps[at + 1], steps[at], *steps[at + 2 :]) for at in range(len(steps) - 1))


def _with_each(steps: Steps, opts: Sequence[Opt]) -> Iterator[Steps]:
    """Adds each opt at the end, and also before any STAGE, whose buffer takes its layout from the loops it finds."""
    staging = next((place for place, step in enumerate(steps) if step.op is OptOps.STAGE), len(steps))
    return ((*steps[:place], opt, *steps[place:]) for opt in opts for place in sorted({staging, len(steps)}))


def _splits(axes: Sequence[Axis]) -> Iterator[Opt]:
    for axis in axes:
        for role in PIECES.get(axis.type, ()):
            amounts = (amount for amount in NEW_AMOUNTS.get(role, ()) if amount <= axis.size)
            yield from (Opt(OptOps.SPLIT, axis.name, (amount, role)) for amount in amounts)


def variations(kernel: Kernel) -> Iterator[Steps]:
    """The schedules near that of `kernel`. The kinds of change take turns, so a short search tries some of each."""
    steps, axes = _steps_of(kernel.opts), [axis for axis in kernel.axes if axis.size > 1]
    swaps = [Opt(OptOps.SWAP, a.name, b.name) for a, b in itertools.combinations(axes, 2) if a.depth == b.depth]
    untiled = [axis for axis in axes if axis.type not in TILE]
    stagings = [Opt(OptOps.STAGE, axis.name, operand.name) for axis in untiled for operand in kernel.operands]
    loops = dict.fromkeys(loop_of_copy(kernel, stage) for stage in kernel.stages)
    pipelines = [Opt(OptOps.PIPELINE, loop.name, 2) for loop in loops if loop and not loop.pipeline and kernel.warp]
    resized = [*_resized(kernel, steps)]
    others = [
        [*_dropped(steps)],
        [*_with_each(steps, [*_splits(axes)])],
        [*_with_each(steps, swaps)],
        [*_with_each(steps, stagings)],
        [*_exchanged(steps)],
        [(*steps, opt) for opt in pipelines],
    ]
    for kind in (resized, *others):
        random.Random(len(kind)).shuffle(kind)
    # Amounts are what the heuristics are least sure of, so they get two turns.
    turns = itertools.zip_longest(resized[::2], resized[1::2], *others)
    return (move for turn in turns for move in turn if move is not None)
