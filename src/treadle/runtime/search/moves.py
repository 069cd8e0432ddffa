"""The schedules that lie one step from a given one."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress

from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.kernel.ir.stages import TILE, Kernel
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


def _steps_of(opts: Sequence[Opt]) -> Steps:
    def is_implied(opt: Opt, after: Opt) -> bool:
        return (opt.op, after.op) == (OptOps.PADTO, OptOps.SPLIT) and (opt.axis, opt.arg) == (after.axis, after.arg[0])

    return (*(opt for opt, after in itertools.pairwise(opts) if not is_implied(opt, after)), *opts[-1:])


def replayed(kernel: Kernel, steps: Steps, target: Target) -> Kernel | None:
    """Leaves out the steps that no longer apply, such as those on an axis that is gone. None if it breaks a limit."""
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


def _resized(kernel: Kernel, steps: Steps) -> Iterator[Steps]:
    sizes = {axis.name: axis.size for axis in kernel.axes if axis.type in TILE}
    for place, step in enumerate(steps):
        if step.op is OptOps.SPLIT and (amount := step.arg[0] or sizes.get(step.axis)):
            near = (amount - 1, amount + 1) if step.arg[1] is AxisType.UPCAST else (amount * 2 // 3, amount * 3 // 2)
            for other in sorted({amount // 2, amount * 2, *(() if step.arg[1] is AxisType.VECTOR else near)}):
                if 1 < other != amount:
                    yield (*steps[:place], Opt(step.op, step.axis, (other, *step.arg[1:])), *steps[place + 1 :])
        elif step.op is OptOps.PIPELINE:
            for depth in (step.arg - 1, step.arg + 1):
                yield (*steps[:place], Opt(step.op, step.axis, depth), *steps[place + 1 :])


def _dropped(steps: Steps) -> Iterator[Steps]:
    return (steps[:place] + steps[place + 1 :] for place in range(len(steps)))


def _exchanged(steps: Steps) -> Iterator[Steps]:
    return ((*steps[:at], steps[at + 1], steps[at], *steps[at + 2 :]) for at in range(len(steps) - 1))


def _with_each(steps: Steps, opts: Sequence[Opt]) -> Iterator[Steps]:
    """At the end, and before any STAGE, since a staged buffer takes its layout from the loops that it finds."""
    staging = next((place for place, step in enumerate(steps) if step.op is OptOps.STAGE), len(steps))
    return ((*steps[:place], opt, *steps[place:]) for opt in opts for place in sorted({staging, len(steps)}))


def variations(kernel: Kernel) -> Iterator[Steps]:
    """Of a kernel that has its opts. The kinds of change take turns, so that a short search tries some of each."""
    steps, axes = _steps_of(kernel.opts), [axis for axis in kernel.axes if axis.size > 1]
    splits = [
        Opt(OptOps.SPLIT, axis.name, (amount, role))
        for axis in axes
        for role in PIECES.get(axis.type, ())
        for amount in NEW_AMOUNTS.get(role, ())
        if amount <= axis.size
    ]
    swaps = [Opt(OptOps.SWAP, a.name, b.name) for a, b in itertools.combinations(axes, 2) if a.depth == b.depth]
    stagings = [Opt(OptOps.STAGE, a.name, each.name) for a in axes if a.type not in TILE for each in kernel.operands]
    loops = dict.fromkeys(loop_of_copy(kernel, stage) for stage in kernel.stages)
    pipelines = [Opt(OptOps.PIPELINE, loop.name, 2) for loop in loops if loop and not loop.pipeline and kernel.warp]
    resized, *others = kinds = [
        list(moves)
        for moves in (
            _resized(kernel, steps),
            _dropped(steps),
            *(_with_each(steps, opts) for opts in (splits, swaps, stagings)),
            _exchanged(steps),
            ((*steps, opt) for opt in pipelines),
        )
    ]
    for kind in kinds:
        random.Random(len(kind)).shuffle(kind)
    # Amounts are what the heuristics are least sure of, so they get two turns.
    turns = itertools.zip_longest(resized[::2], resized[1::2], *others)
    return (move for turn in turns for move in turn if move is not None)
