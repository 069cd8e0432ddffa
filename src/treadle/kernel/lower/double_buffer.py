"""Double buffering: on a GPU, each tile is read into registers an iteration early, while the one before is used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.index import Index
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Rewriter, Space, Storage, load, open_guards
from treadle.kernel.ir.stages import THREADS, TILE, Axis, Kernel, Stage, Store, offset_in, volume
from treadle.kernel.lower.pipelining import is_pipelined


def _fetched_ahead(kernel: Kernel, stage: Stage) -> Axis | None:
    """The reduction loop in each iteration of which a block's threads copy one tile from tensors to shared memory."""
    loops = [axis for axis in stage.axes if axis.type not in TILE]
    is_copy = stage.reduction is None and len(stage.stores) == 1 and stage.stores[0].storage.space is Space.LOCAL
    if not (is_copy and loops and any(axis.type in THREADS for axis in stage.axes)):
        return None
    loop = loops[-1]
    if loop.type is not AxisType.REDUCE or not kernel.is_shared(loop) or loop.size <= 1:
        return None
    reads_tensors = all(each.storage in kernel.operands for each in stage.loads)
    return loop if reads_tensors and not is_pipelined(kernel, stage) else None


def _with_fetch_ahead(kernel: Kernel, copy: Stage, loop: Axis, name: str) -> Kernel:
    """`copy` stores from registers called `name`, which are filled before `loop`, and again after each such store."""
    (storage, address, value), depth = copy.stores[0], copy.axes.index(loop)
    own = [each for each in copy.axes[depth + 1 :] if each.type not in THREADS]
    registers, place = Storage(name, value.dtype, volume(own), Space.PRIVATE), offset_in(own)
    fetch = replace(copy, stores=(Store(registers, place, value),))
    stages = list(kernel.stages)
    start, position = stages.index(kernel.inside(loop)[0]), stages.index(copy)
    stages[position : position + 1] = [
        replace(copy, stores=(Store(storage, address, load(registers, place)),)),
        _moved(fetch, loop, loop.index + 1, copy.axes[: depth + 1], "next"),
    ]
    stages.insert(start, _moved(fetch, loop, 0, copy.axes[:depth], "first"))
    return kernel.with_stages(stages)


def double_buffered(kernel: Kernel) -> Kernel:
    for number, stage in enumerate(kernel.stages):
        if loop := _fetched_ahead(kernel, stage):
            kernel = _with_fetch_ahead(kernel, stage, loop, f"ahead{number}")
    return kernel


def _moved(stage: Stage, axis: Axis, step: Index, loops: Sequence[Axis], suffix: str) -> Stage:
    """`stage` as it is at `step` of `axis`, if there is such a step, inside `loops` and with a tile of its own."""
    tile = {each: replace(each, name=f"{each.name}_{suffix}") for each in stage.axes if each.type in TILE}
    moved = stage.rewritten(Rewriter({axis.symbol: step} | {old.symbol: new.index for old, new in tile.items()}))
    return replace(moved, axes=(*loops, *tile.values()), guards=open_guards([*moved.guards, axis.extent - 1 - step]))
